"""`acp-host login`."""

import click


@click.command()
def login() -> None:
    """Choose a model for `--backend model`, and keep its key in a private file."""
    from acp_host.backends.model.login import Saved, login_file
    from acp_host.backends.model.providers import PROVIDERS, Endpoint
    from acp_host.protocol.errors import RpcError

    def one_name(text: str) -> str:
        if len(text.split()) != 1 or "," in text:
            raise click.BadParameter("Give one name, as the provider spells it")
        return text.strip()

    try:
        saved = Saved.load()
        names = click.Choice([name for name in PROVIDERS if "-" not in name], case_sensitive=False)
        provider = PROVIDERS[name := click.prompt("Provider", type=names)]
        model = f"{name}:{click.prompt('Model', value_proc=one_name)}"
        url_name, key_name = f"{provider.prefix}_BASE_URL", f"{provider.prefix}_API_KEY"
        url = click.prompt("Address", default=saved.env.get(url_name, provider.url)).strip()
        kept = saved.env.get(key_name, "") if url == saved.env.get(url_name) else ""
        asked = "Key (Enter keeps the saved one)" if kept else "Key (Enter if it needs none)"
        key = click.prompt(asked, default=kept, show_default=False, hide_input=True).strip()
        if not key and url == provider.url and not provider.local:
            raise click.ClickException(f"{name} needs a key, so nothing was saved")
        saved.env |= {url_name: url, key_name: key}
        Endpoint.find(model, saved.env)
        saved.models = [*dict.fromkeys([model, *saved.models])]
        saved.save()
    except (ValueError, OSError, RpcError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Saved in {login_file()}. New sessions of `--backend model` use {model}.")
