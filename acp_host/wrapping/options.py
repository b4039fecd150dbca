"""An agent's modes, models and config options, which the host keeps as one list."""

from typing import Any, Final

from acp_host.codec import Json
from acp_host.conversation.config import accepts, mode_option, with_values
from acp_host.conversation.events import objects
from acp_host.protocol import from_v1

_MODEL: Final = "model"
_SWITCH: Final = ((True, "on", "true"), (False, "off", "false"))


class Options:
    def __init__(self, version: int) -> None:
        self._version = version
        self._own: list[Json] = []
        self._modes: Json | None = None
        self.mode_reports = 0  # how often the agent has said which mode it is in
        self.models: Json | None = None  # from before config options, and still common

    @property
    def current(self) -> list[Json]:
        options = from_v1.config_options(self._own, self._modes)
        if self._is_model(_MODEL) and self.models:
            listed = objects(self.models.get("availableModels"))
            choices = [from_v1.renamed(model, "modelId", "value") for model in listed]
            option = {"configId": _MODEL, "name": "Model", "category": "model", "type": "select"}
            value = self.models.get("currentModelId")
            options.append(option | {"currentValue": value, "options": choices})
        return options

    def absorb(self, fields: Json) -> None:
        """Take in a setup response, or an update of the options or the mode."""
        if isinstance(fields.get("modes"), dict):
            self._modes = fields["modes"]
        if isinstance(fields.get("models"), dict):
            self.models = fields["models"]
        if isinstance(fields.get("configOptions"), list):
            given = from_v1.config_options(fields["configOptions"])
            self._own = [option for option in given if isinstance(option.get("configId"), str)]
        if "currentModeId" in fields and (mode := mode_option(self.current)):
            self.assume(mode["configId"], fields["currentModeId"])
            self.mode_reports += 1

    def assume(self, config_id: str, value: Any) -> None:
        """Note a value that the agent has taken."""
        if self._modes and self._is_mode(config_id):
            self._modes = self._modes | {"currentModeId": value}
        if self._is_model(config_id):
            self.assume_model(value)
        self._own = with_values(self._own, {config_id: value})

    def assume_model(self, model_id: Any) -> None:
        self.models = self.models and self.models | {"currentModelId": model_id}

    def value(self, config_id: str) -> Any:
        return self._find(config_id).get("currentValue")

    def spelled(self, config_id: str, value: Any) -> Any:
        """For a client that has no boolean options, agents offer a choice of "on" and "off"."""
        same = next((each for each in _SWITCH if value in each), ())
        return next((each for each in (value, *same) if self.takes(config_id, each)), value)

    def takes(self, config_id: str, value: Any) -> bool:
        return accepts(self._find(config_id), value)

    def request(self, config_id: str, value: str | bool) -> tuple[str, Json]:
        """The method and params that set a value."""
        if self._is_mode(config_id):
            return "session/set_mode", {"modeId": value}
        if self._is_model(config_id):
            return "session/set_model", {"modelId": value}
        params: Json = {"configId": config_id, "value": value}
        if isinstance(value, bool) or self._version > 1:
            params["type"] = "boolean" if isinstance(value, bool) else "id"
        return "session/set_config_option", params

    def _find(self, config_id: str) -> Json:
        return next((option for option in self.current if option["configId"] == config_id), {})

    def _is_mode(self, config_id: str) -> bool:
        """Whether it is the option that stands in for v1's modes."""
        stand_in = None if mode_option(self._own) else mode_option(self.current)
        return stand_in is not None and stand_in["configId"] == config_id

    def _is_model(self, config_id: str) -> bool:
        """Whether it is the option that stands in for `models`."""
        has_own = any(_MODEL in (o["configId"], o.get("category")) for o in self._own)
        return config_id == _MODEL and self.models is not None and not has_own
