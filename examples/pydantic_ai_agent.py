"""Your own pydantic-ai agent, with durable sessions. Needs `acp-host[model]` and a key."""

from pathlib import Path

from pydantic_ai import Agent, RunContext

from acp_host import Host
from acp_host.backends.model import ModelBackend

agent = Agent("anthropic:claude-sonnet-5-5", deps_type=Path, instructions="You keep notes.")


@agent.tool
def list_files(context: RunContext[Path]) -> list[str]:
    """List the files in the project."""
    return sorted(path.name for path in context.deps.iterdir())


@agent.tool
def add_note(context: RunContext[Path], text: str) -> str:
    """Add a line to the project's notes.txt."""
    with (context.deps / "notes.txt").open("a", encoding="utf-8") as notes:
        notes.write(f"{text}\n")
    return "Added"


if __name__ == "__main__":
    backend = ModelBackend(agent, deps=lambda turn: Path(turn.cwd), trusted_tools=["list_files"])
    Host(backend).run_stdio()
