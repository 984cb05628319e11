"""The bodies of requests, after OpenAI's schema (github.com/openai/openai-openapi)."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mdlm.serving.limits import Refusal

# We cannot honour these fields, so each may have only the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "top_logprobs"], (0,)),
    **dict.fromkeys(["logprobs", "echo", "store"], (False,)),
    **dict.fromkeys(["tools", "functions"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **{"best_of": (1,), "modalities": (["text"],), "service_tier": ("auto", "default")},
    "parallel_tool_calls": (True, False),  # There are no tools.
}

_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1)]
_TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _NamedSchema(_Strict):
    definition: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # The output always matches.


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "_Format":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("give `json_schema` if, and only if, that is the type")
        return self


class Body(_Strict):
    """The fields of both routes. One that is left out, or null, takes the server's default."""

    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: _Count = 1
    seed: int | None = None
    stop: _Stop | list[_Stop] = []
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: _Format = _Format(type="text")
    # These only label a request.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, str] = {}
    # These are ours.
    sampler: Annotated[str, Field(max_length=200)] | None = None
    sampler_settings: dict[str, bool | int | float | str] = {}
    trace: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_neutral_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in fields.keys() & _UNSUPPORTED.keys():
            value = fields.pop(name)
            # A completion's `logprobs: 0` does ask for them, although 0 equals False.
            if value not in _UNSUPPORTED[name] or (name == "logprobs" and value is not False):
                message = f"`{name}` is not supported; leave it out"
                raise Refusal(400, message, name, "unsupported_parameter")
        return fields

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def json_schema(self) -> dict[str, Any] | None:
        if named := self.response_format.json_schema:
            return named.definition
        return {"type": "object"} if self.response_format.type == "json_object" else None

    @property
    def prompts(self) -> list[Any]:
        """Each is a text, token ids or chat messages, and gets `n` completions."""
        raise NotImplementedError


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]

    @property
    def prompts(self) -> list[Any]:
        # Chat templates know OpenAI's `developer` by its earlier name.
        return [
            [x | {"role": "system"} if x.get("role") == "developer" else x for x in self.messages]
        ]


class TextBody(Body):
    prompt: str | Annotated[list[str] | list[int] | list[list[int]], Field(min_length=1)] = ""
    suffix: str = ""

    @property
    def prompts(self) -> list[Any]:
        single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if single else [*self.prompt]


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], body: bytes) -> AnyBody:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])[:60] if first["loc"] else None
        if first["type"] == "extra_forbidden":
            message = f"`{'.'.join(map(str, first['loc'])):.80}` is not supported; leave it out"
            raise Refusal(400, message, name, "unsupported_parameter") from None
        raise Refusal(400, f"{f'`{name}`' if name else 'the body'}: {first['msg']}", name) from None
