"""Assignment of roles to columns: by their whole names, then by the words in them, then by content."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from ..errors import ContrastiveError, format_option, suggest_nearest
from ..readers import names, words
from ..readers.names import get_stem, normalize_name
from ..readers.numbers import is_equal, is_number
from ..readers.sources import COLUMN_OPTIONS, DISABLED, ReadOptions, format_options
from ..readers.values import is_question, is_sentence, split_phrasings, to_list
from ..readers.words import NameRole
from .column_profile import ColumnProfile
from .labels import format_inverted_meaning, is_label_value, is_label_word
from .positions import assign_by_position
from .roles import RoleError, Roles

_ANSWER_ROLES = (NameRole.CONTEXTS, NameRole.REFERENCE, NameRole.ANSWER)


def find_roles(profile: ColumnProfile, options: ReadOptions) -> Roles:
    """Return the roles of the columns in `profile`, or raise an error with the options that resolve them all."""
    try:
        return _RoleFinder(profile, options).assign_roles()
    except RoleError as error:
        suggestion = _complete_suggestion(profile, options, error.suggestion)
        fix = f"Pass {format_options(suggestion)}. {error.advice}".strip() if suggestion else error.advice
        columns = ", ".join(islice(profile.columns.values(), 30))
        raise ContrastiveError(f"{profile.source.name} has columns {columns}, and {error.cause}.\n{fix}") from None


def _complete_suggestion(profile: ColumnProfile, options: ReadOptions, suggestion: dict[str, Any]) -> dict[str, Any]:
    """Add the options that the next errors would ask for, so that the suggestion works as it is."""
    try:
        if suggestion:
            _RoleFinder(profile, replace(options, **suggestion)).assign_roles()
    except RoleError as error:
        if error.suggestion.keys() - suggestion.keys():
            return _complete_suggestion(profile, options, suggestion | error.suggestion)
    return suggestion


def _has_question_line(value: Any) -> bool:
    return any(is_question(line) for item in to_list(value) for line in split_phrasings(str(item)))


class _RoleFinder:
    def __init__(self, profile: ColumnProfile, options: ReadOptions) -> None:
        self.profile, self.options = profile, options
        anchors, positive, negative, label = requested = [self._parse_option(option) for option in COLUMN_OPTIONS]
        keys = [key for columns in requested for key in columns]
        if len(label) > 1 or (options.anchor_column is not None and not anchors) or len(set(keys)) < len(keys):
            fix = "Select an anchor, at most one label, and no column twice."
            raise RoleError(f"the column options conflict: {options.format_values()}", fix)
        self.roles = Roles("".join(anchors[:1]), anchors[1:], positive, negative, "".join(label))

    def assign_roles(self) -> Roles:
        roles, options = self.roles, self.options
        if self.profile.source.has_header is False:
            if not roles.anchor:
                return assign_by_position(self.profile, options)
            self._reject_unknown_label()
            return roles

        if options.negative_column is None:
            roles.negative = self._find_listed(names.NEGATIVE, NameRole.NEGATIVE)
        self._assign_texts()
        if not roles.positive:
            roles.negative = [key for key in roles.negative if self._is_listed_negative(key)]
        if options.label_column is None:
            tiers = names.PAIR_LABEL if roles.positive else names.CLASS
            roles.label = self._find_by_name("label", tiers) or self._find_label_by_words()
        for role, role_names in names.AUXILIARY.items():
            setattr(roles, role, next((key for key in self._get_unassigned() if key in role_names), ""))
        roles.split = next(filter(self._is_split_column, self._get_unassigned()), "")
        if options.positive_column is None and not roles.positive:
            self._reject_unknown_positive()
        self._reject_unknown_label()
        if options.label_meaning and not roles.label:
            cause = f"none is recognized as the label for {format_option('label_meaning', options.label_meaning)}"
            raise RoleError(cause, f"Pass {format_option('label_column')}.")
        self._warn_about_unread_columns()
        self._reject_ids()
        return roles

    def _assign_texts(self) -> None:
        roles, infer_anchor = self.roles, self.options.anchor_column is None
        infer_positive = self.options.positive_column is None
        if infer_anchor:
            self._assign_numbered_questions()
        self._assign_sentence_pair()
        if infer_positive and not roles.positive:
            roles.positive = self._find_listed(names.POSITIVE[0], NameRole.POSITIVE)
        roles.anchor = roles.anchor or self._find_anchor()
        if not roles.is_sentence_pair:
            roles.phrasings += self._find_by_words(NameRole.PHRASING)
        if infer_positive and not roles.positive:
            roles.positive = [answer] if (answer := self._find_answer()) else self._find_positive_by_content()
        if not infer_anchor:
            roles.phrasings = self._parse_option("anchor_column")[1:]
        if infer_positive and not roles.positive:
            # With no answer, the phrasings of a question are its positives.
            roles.positive = self._find_by_words(NameRole.PHRASING) + (roles.phrasings if infer_anchor else [])
            roles.phrasings = [key for key in roles.phrasings if key not in roles.positive]
        if infer_positive:
            self._reject_numeric_positive()

    def _get_unassigned(self) -> list[str]:
        assigned = self.roles.assigned_columns
        return [key for key in self.profile.columns if key not in assigned]

    def _parse_option(self, option: str) -> list[str]:
        """Return the columns that `option` selects; none if it is unset or `none`."""
        value, columns = getattr(self.options, option), self.profile.columns
        if value is None or (normalize_name(value) == DISABLED and DISABLED not in columns):
            return []
        requested = [value] if normalize_name(value) in columns else value.split(",")
        for name in requested:
            if normalize_name(name) not in columns:
                fix = f"Correct {format_option(option, value)}.{suggest_nearest(name, columns.values())}"
                raise RoleError(f"none is called {name}", fix)
        return [normalize_name(name) for name in requested]

    def _select_one(self, role: str, keys: list[str]) -> str:
        if len(keys) > 1:
            candidates = [self.profile.columns[key] for key in keys]
            cause = f"{' and '.join(candidates)} could each be the {role}"
            raise RoleError(cause, "Or name another of them.", **{f"{role}_column": candidates[0]})
        return "".join(keys)

    def _find_by_name(self, role: str, tiers: Sequence[frozenset[str]]) -> str:
        """Return the unassigned column in the first tier that has one, or an empty string."""
        for tier in tiers:
            # `sentence2` alone is half of a pair, not a single text, so `names.TEXT` must match exactly.
            keys = [key for key in self._get_unassigned() if (key if tier is names.TEXT else get_stem(key)) in tier]
            if role == "label":  # `gold_label` and `label` aggregate the annotators' `label1`, `label2` and so on.
                unnumbered = [key for key in keys if key in tier or get_stem(key) not in keys]
                keys = ["goldlabel"] if "goldlabel" in keys else unnumbered
            if keys:
                return self._select_one(role, keys)
        return ""

    def _find_by_words(self, role: NameRole) -> list[str]:
        keys = [key for key in self._get_unassigned() if words.infer_role(self.profile.columns[key]) is role]
        if role is NameRole.PHRASING:
            explicit = [key for key in keys if words.is_explicit_phrasing(self.profile.columns[key])]
            keys = [key for key in keys if key in explicit or self.profile.is_majority(key, _has_question_line)]
        # Sparse columns may be empty in the whole sample.
        texts = [key for key in keys if self.profile.is_text(key) and not self.profile.is_majority(key, is_label_word)]
        is_required = role in _ANSWER_ROLES and not texts and not names.is_known(self.roles.anchor)
        allow_empty = is_required or role in (NameRole.PHRASING, NameRole.NEGATIVE)
        return [key for key in keys if key in texts or (allow_empty and not self.profile.samples[key])]

    def _find_listed(self, role_names: frozenset[str], role: NameRole) -> list[str]:
        """Return all columns of a role that may have several."""
        by_words = self._find_by_words(role)
        return [key for key in self._get_unassigned() if get_stem(key) in role_names or key in by_words]

    def _is_listed_negative(self, key: str) -> bool:
        """Next to single texts, an empty column is a negative only by its whole name or by an option."""
        return bool(self.profile.samples[key] or self.options.negative_column) or get_stem(key) in names.NEGATIVE

    def _has_answer(self) -> bool:
        columns, profile = self.profile.columns, self.profile
        keys = [key for key in columns if words.infer_role(columns[key]) in (NameRole.POSITIVE, *_ANSWER_ROLES)]
        return any(profile.is_text(key) and not profile.is_majority(key, is_label_word) for key in keys)

    def _assign_numbered_questions(self) -> None:
        """Next to an answer, `Question 1`, `Question 2` and so on are phrasings of one question."""
        columns = self.profile.columns
        keys = [key for key in self._get_unassigned() if words.infer_role(columns[key]) is NameRole.QUERY]
        keys = [key for key in keys if self.profile.is_text(key) or not self.profile.samples[key]]
        has_label = bool(names.PAIR_LABEL[0] & columns.keys())
        if len(keys) > 1 and len(set(map(get_stem, keys))) == 1 and self._has_answer() and not has_label:
            self.roles.anchor, *self.roles.phrasings = keys

    def _assign_sentence_pair(self) -> None:
        roles = self.roles
        pairs = [pair for pair in names.SENTENCE_PAIRS if set(pair) <= self.profile.columns.keys()]
        if roles.phrasings or not (pair := next(iter(pairs), None) or self._find_numbered_pair()):
            return
        unassigned = [key for key in pair if key not in roles.assigned_columns]
        if not roles.anchor and unassigned:
            roles.anchor = unassigned.pop(0)
        if self.options.positive_column is None and roles.anchor in pair:
            roles.positive = unassigned
        roles.is_sentence_pair = pair != ("q", "a")

    def _find_numbered_pair(self) -> tuple[str, ...]:
        """Return the only two text columns whose names differ by an ordinal, if no name denotes an anchor."""
        groups = defaultdict(list)
        for key, name in self._get_candidates().items():
            role = words.infer_role(name)
            if get_stem(key) in names.ANCHOR[0] or key in names.TEXT.union(*names.ANCHOR):
                return ()
            if (ordinal := words.split_ordinal(name)) and role in (None, NameRole.QUERY):
                if self.profile.is_text(key) and not self.profile.is_tag(key):
                    groups[ordinal[0]].append((ordinal[1], key))
            elif role in (NameRole.QUERY, NameRole.INPUT):
                return ()
        pairs = [tuple(key for _, key in sorted(group)) for group in groups.values() if len(group) > 1]
        is_unique = len(pairs) == 1 and len(pairs[0]) == 2
        return pairs[0] if is_unique and not self.options.named_columns - {self.roles.label} else ()

    def _find_anchor(self) -> str:
        profile, columns, unassigned = self.profile, self.profile.columns, self._get_unassigned()
        if anchor := self._find_by_name("anchor", names.ANCHOR):
            return anchor
        if "inputids" in columns and not names.TEXT & columns.keys():
            raise RoleError("no text", "Pass the texts, not token IDs: the trainer tokenizes them.")
        # An instruction that many rows share is a prompt, not an anchor.
        inputs = [key for key in self._find_by_words(NameRole.INPUT) if not profile.is_constant(key)]
        if anchor := self._select_one("anchor", self._find_by_words(NameRole.QUERY) or inputs):
            return anchor
        # Next to an answer or a passage, a column called `text` could be either side.
        has_positive = any(get_stem(key) in names.POSITIVE[1] for key in unassigned)
        if not has_positive and (anchor := self._find_by_name("anchor", [names.TEXT])):
            return anchor
        if len(columns) == 1 and unassigned and profile.is_text(unassigned[0]):
            return unassigned[0]
        texts = self._find_unknown_texts()
        unnamed = [key for key in texts if words.infer_role(columns[key]) is None and key not in names.POSITIVE[1]]
        questions = [key for key in unnamed if profile.is_majority(key, is_question)]
        if len(questions) == 1 and len(questions) < len(texts) + len(self.roles.positive):
            self._warn_about_inferred_role("anchor", questions[0], "holds questions")
            return questions[0]
        advice = ""
        if profile.source.has_header:
            advice = f"If the first row is data, pass {format_option('header', False)}."
        if candidates := questions or unnamed or texts:
            advice = f"Or name other columns. {advice}".strip()
            raise RoleError("none is recognized as the anchor", advice, anchor_column=columns[candidates[0]])
        if any(map(names.is_id, columns.values())) and not any(map(profile.is_text, columns)):
            raise RoleError("it contains IDs, not texts", "Pass the directory that has corpus, queries and qrels.")
        raise RoleError("none is recognized as the anchor", f"Pass {format_option('anchor_column')}. {advice}".strip())

    def _find_answer(self) -> str:
        if answer := self._find_by_name("positive", names.POSITIVE[1:2]):
            return self._prefer_reference(answer)
        by_words = next(filter(None, map(self._find_by_words, _ANSWER_ROLES)), [])
        # `text` is the passage of a `query`, but next to `instruction` and `output` it is their concatenation.
        is_text_first = not by_words or names.is_known(self.roles.anchor)
        text = self._find_by_name("positive", [names.TEXT]) if is_text_first else ""
        return text or self._select_one("positive", by_words)

    def _prefer_reference(self, answer: str) -> str:
        """Next to `ground_truth`, the column `answer` holds the output of a model under evaluation."""
        columns = self.profile.columns
        references = [key for key in self._find_by_words(NameRole.REFERENCE) if key != answer]
        if not references or words.is_passage(columns[answer]) or words.infer_role(answer) is not NameRole.ANSWER:
            return answer
        is_explicit = len(references) == 1 and words.is_reference_answer(columns[references[0]])
        is_complete = len(self.profile.samples[references[0]]) >= len(self.profile.samples[answer])
        selected, unread = (references[0], answer) if is_explicit and is_complete else (answer, references[0])
        fix = f"Pass {format_option('positive_column', columns[unread])} if that is wrong."
        self.roles.warnings += (f"{columns[selected]} is read as the positive, and {columns[unread]} is not. {fix}",)
        return selected

    def _find_positive_by_content(self) -> list[str]:
        """Return the only other text column, if the anchors are questions and it has statements."""
        profile, keys = self.profile, self._find_unknown_texts()
        if len(keys) != 1 or self.roles.anchor in names.TEXT or words.is_attribute(name := profile.columns[keys[0]]):
            return []
        is_statement = profile.is_majority(keys[0], lambda value: is_sentence(value) and not is_question(value))
        if (
            not is_statement
            or words.has_negative_marker(name)
            or not profile.is_majority(self.roles.anchor, is_question)
        ):
            return []
        self._warn_about_inferred_role("positive", keys[0], "is the only other text")
        return keys

    def _find_label_by_words(self) -> str:
        roles, profile = self.roles, self.profile
        if not roles.positive or roles.negative:
            return ""
        keys = []
        for key, name in self._get_candidates().items():
            values = {value for value in profile.labels.get(key, ()) if value not in (None, "")}
            is_binary = all(is_label_word(value) or is_equal(value, 0, 1) for value in values)
            is_label = is_binary or (roles.is_sentence_pair and all(map(is_number, values)) and "quality" not in key)
            if len(values) > 1 and is_label and words.is_pair_label(name, roles.is_sentence_pair):
                keys.append(key)
        return self._select_one("label", keys)

    def _get_candidates(self) -> dict[str, str]:
        """Return the unassigned columns, except for flags and IDs, as a mapping from key to original name."""
        columns = {key: self.profile.columns[key] for key in self._get_unassigned()}
        return {key: name for key, name in columns.items() if key not in names.FLAGS and not names.is_id(name)}

    def _find_unknown_texts(self) -> list[str]:
        known = names.METADATA.union(names.AUXILIARY["prompt"], names.SPLIT, *names.CLASS, *names.PAIR_LABEL)
        keys = [key for key in self._get_candidates() if key not in known and self.profile.is_text(key)]
        return [key for key in keys if not self.profile.is_tag(key)] or keys

    def _is_split_column(self, key: str) -> bool:
        """`split` qualifies if any value denotes a split; a generic name such as `dataset` needs the value `train`."""
        values = map(str, self.profile.labels[key]) if key in names.SPLIT else ()
        return any(map(names.infer_split, values)) if key.endswith("split") else "train" in map(normalize_name, values)

    def _warn_about_inferred_role(self, role: str, key: str, reason: str) -> None:
        fix = f"Pass {format_option(f'{role}_column')} if that is wrong."
        self.roles.warnings += (f"{self.profile.columns[key]} is read as the {role}, because it {reason}. {fix}",)

    def _warn_about_unread_columns(self) -> None:
        roles, columns = self.roles, self.profile.columns
        unread = [key for key in self._get_unassigned() if words.has_negative_marker(columns[key])]
        if unread and self.options.negative_column is None:
            listing = ", ".join(columns[key] for key in unread)
            fix = f"If it holds the texts of negatives, list it in {format_option('negative_column')}."
            roles.warnings += (f"{listing} is not read, although its name marks negatives. {fix}",)
        if roles.positive and not roles.is_sentence_pair and (unread := self._find_unread_phrasings()):
            value = ",".join(columns[key] for key in (roles.anchor, *roles.phrasings, *unread))
            listing, option = ", ".join(columns[key] for key in unread), format_option("anchor_column", value)
            roles.warnings += (f"Further phrasings are not read, if {listing} holds any. Pass {option}.",)

    def _find_unread_phrasings(self) -> list[str]:
        """Return the unassigned columns whose name or content alone suggests phrasings of the anchor."""
        profile, keys = self.profile, self._find_by_words(NameRole.PHRASING)
        if self.options.anchor_column is not None:
            return keys
        for key in self._find_unknown_texts():
            name = profile.columns[key]
            if words.has_negative_marker(name) or words.is_attribute(name) or profile.is_tag(key):
                continue
            if words.infer_role(name) is NameRole.PHRASING or profile.is_majority(key, _has_question_line):
                keys.append(key)
        return list(dict.fromkeys(keys))

    def _reject_ids(self) -> None:
        """An answer may be a number, but two roles without any text suggest references to another table."""
        profile, keys = self.profile, [self.roles.anchor, *self.roles.positive[:1], *self.roles.negative[:1]]
        id_names = [profile.columns[key] for key in keys if profile.samples[key] and not profile.is_text(key)]
        if len(id_names) > 1 and self.options.anchor_column is None:
            cause = f"{' and '.join(id_names)} contain IDs or numbers, not texts"
            advice = "That trains on them as they are. If they refer to other files, replace them with their texts."
            raise RoleError(cause, advice, anchor_column=profile.columns[self.roles.anchor])

    def _reject_unknown_positive(self) -> None:
        # Single texts with negatives are rare, except under the column names that `mine` writes.
        is_mined = (self.roles.anchor, self.roles.negative) == ("anchor", ["negative"])
        cause, disable = "none is recognized as the positive", format_option("positive_column", DISABLED)
        if candidates := self._find_unknown_texts():
            key = candidates[0]
            if not self.profile.is_tag(key):
                advice = f"Or pass {disable} to train on single texts."
                raise RoleError(cause, advice, positive_column=self.profile.columns[key])
            if self.options.label_column is None and not self.roles.label:
                advice = f"That trains on texts with a class. Or pass only {disable} to train on single texts."
                raise RoleError(cause, advice, positive_column=DISABLED, label_column=self.profile.columns[key])
        if candidates or (self.roles.negative and not is_mined):
            advice = f"That trains on single texts. Or name a column in {format_option('positive_column')}."
            raise RoleError(cause, advice, positive_column=DISABLED)

    def _reject_numeric_positive(self) -> None:
        """`positive` may hold vote counts, and `doc` may hold IDs, while another column holds the text."""
        profile, positive = self.profile, self.roles.positive
        positive_names = frozenset().union(*names.POSITIVE)
        alternatives = [key for key in self._get_unassigned() if key in positive_names and profile.is_text(key)]
        if positive and alternatives and profile.samples[positive[0]] and not profile.is_text(positive[0]):
            suggestion = {"positive_column": profile.columns[alternatives[0]]}
            if self.roles.negative:
                suggestion["negative_column"] = DISABLED
            raise RoleError(f"{profile.columns[positive[0]]} contains numbers or IDs", **suggestion)

    def _reject_unknown_label(self) -> None:
        """Ignoring a label column would train non-matching pairs as positives."""
        roles, profile = self.roles, self.profile
        if not roles.positive or roles.negative or roles.label or self.options.label_column:
            return
        for key, name in self._get_candidates().items():
            has_duplicates = len(set(map(str, profile.samples[key]))) < len(profile.samples[key])
            may_be_graded = (roles.is_sentence_pair and has_duplicates) or words.has_relevance_word(name)
            is_graded = may_be_graded and profile.is_majority(key, is_label_value)
            is_score_list = key in ("scores", "relevances") and profile.is_majority(key, lambda v: isinstance(v, list))
            cause = f"{name} may be a pair label"
            if is_score_list:
                raise RoleError(cause, "That makes every listed passage a positive.", label_column=DISABLED)
            if is_graded or profile.is_binary(key):
                advice = f"Or pass {format_option('label_column', DISABLED)} to ignore it."
                suggestion = {"label_column": name}
                if words.has_negative_marker(name) and profile.is_binary(key):
                    suggestion["label_meaning"] = format_inverted_meaning(profile.samples[key])
                raise RoleError(cause, advice, **suggestion)
