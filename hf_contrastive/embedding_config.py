"""The settings that, together with a model's weights and tokenizer, determine its embeddings."""

from dataclasses import dataclass, field

from .errors import create_option_error

POOLINGS = ("cls", "mean", "last")


@dataclass(frozen=True)
class EmbeddingConfig:
    """Pooling, maximum length and prompts. The field names are keys in saved files.

    `pooling` is empty and `max_length` is 0 only in a saved configuration that does not specify them.
    """

    pooling: str = ""
    max_length: int = 0
    query_prompt: str = ""
    document_prompt: str = ""
    other_prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None  # `query`, `document` or a key of `other_prompts`
    lower_case: bool = False
    end_token: bool = False  # whether the tokenizer must end every text with a special token
    matryoshka_dims: list[int] = field(default_factory=list)  # the truncated dimensions that the model was trained for

    @property
    def prompts(self) -> dict[str, str]:
        return {**self.other_prompts, "query": self.query_prompt, "document": self.document_prompt}

    def get_prompt(self, role: str | None) -> str:
        """Return the prompt for `role`, which may be None if there is a default prompt or both roles share one."""
        if role not in (None, "query", "document"):
            raise create_option_error("role", role, "query or document")
        if role is None and self.default_prompt_name:
            return self.prompts[self.default_prompt_name]
        if role is None and self.query_prompt != self.document_prompt:
            prompts = f"{self.query_prompt!r} and {self.document_prompt!r}"
            raise create_option_error("role", role, f"query or document, which have different prompts ({prompts})")
        return self.query_prompt if role == "query" else self.document_prompt


def check_pooling(pooling: str | None) -> None:
    if pooling is not None and pooling not in POOLINGS:
        raise create_option_error("pooling", pooling, f"one of {', '.join(POOLINGS)}")
