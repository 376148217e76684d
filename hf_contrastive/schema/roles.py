"""The roles of a source's columns, and the error for roles that cannot be inferred."""

from dataclasses import dataclass, field

from ..errors import ContrastiveError
from ..readers.values import to_list
from .column_profile import ColumnProfile


@dataclass
class Roles:
    """The normalized column names for each role."""

    anchor: str = ""
    phrasings: list[str] = field(default_factory=list)  # Further anchors for the row's positives.
    positive: list[str] = field(default_factory=list)
    negative: list[str] = field(default_factory=list)
    label: str = ""
    prompt: str = ""
    positive_scores: str = ""
    negative_scores: str = ""
    split: str = ""
    is_sentence_pair: bool = False
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, list[str]]:
        return {role: to_list(value) for role, value in vars(self).items() if value and isinstance(value, str | list)}

    @property
    def assigned_columns(self) -> set[str]:
        return set().union(*self.to_dict().values())

    def format_summary(self, profile: ColumnProfile) -> str:
        parts = [f"{role} = {', '.join(profile.columns[key] for key in keys)}" for role, keys in self.to_dict().items()]
        if ignored := [name for key, name in profile.columns.items() if key not in self.assigned_columns]:
            parts.append(f"ignored: {', '.join(ignored)}")
        if profile.source.layout:
            parts.append(f"read as {profile.source.layout}")
        return "; ".join(parts)


class RoleError(ContrastiveError):
    """The roles are ambiguous. `suggestion` holds the column options that resolve `cause`."""

    def __init__(self, cause: str, advice: str = "", **suggestion: str) -> None:
        super().__init__(cause)
        self.cause, self.advice, self.suggestion = cause, advice, suggestion
