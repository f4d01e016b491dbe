"""Which column of a row has which role. A guess that leaves a likelier reading is refused."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vlm_ddp.dataset.example import Example
from vlm_ddp.flags import DEFAULT_RECORD_FORMAT
from vlm_ddp.util.errors import BadRow

type Layout = dict[str, list[str]]  # a role, and the columns that have it
type Parser = Callable[[Any, "Reading"], list[Example]]  # turns a row into its examples

# A role, and the column names that have it, the likeliest first.
ROLES = {
    "image": (
        "image",
        "images",
        "imagepath",
        "filename",
        "imagefile",
        "imagename",
        "filepath",
        "file",
        "path",
        "imgname",
    ),
    "video": ("video", "videos", "videopath", "frames"),
    "question": ("question", "query", "prompt", "instruction"),
    "answer": ("answers", "answer", "completion", "response", "output"),
    "caption": ("caption", "captions", "text"),
    "messages": ("messages", "conversations", "conversation"),
    "texts": ("texts",),
    "system": ("system", "systemprompt"),
    "page": ("page", "pages"),
    "id": ("questionid", "id"),
}
KNOWN_COLUMNS = {name for names in ROLES.values() for name in names}
TEXT_ROLES = ("question", "answer", "caption", "messages", "texts", "fields")

# Columns of the sheet that evaluate.py writes, which are no fields when it is read back.
TO_CHECK = "to check"
IMAGE_FOLDER = "image folder"
NOT_ANSWERED = "not answered"  # starts the note on a document that is bad, or still to come
CUT_OFF = "cut off"

# These names have a role only beside a partner. Alone, they could be fields of a document.
QUESTION_BESIDE_ANSWER = ("input", "problem", "prefix")
ANSWER_BESIDE_QUESTION = ("label", "labels", "suffix", "target", "solution", "groundtruth")

# In a sheet of fields, these names could as well be fields. Each is given with its role.
DOUBTFUL_FIELDS = {"id": "id", "system": "system", "pages": "page"}

# Names that a sheet's header can't give to a field without saying so.
RESERVED = {
    *KNOWN_COLUMNS,
    *QUESTION_BESIDE_ANSWER,
    *ANSWER_BESIDE_QUESTION,
    "tocheck",
    "imagefolder",
}

# Columns that only describe a row, and so make no other reading likelier.
METADATA = re.compile(
    r"(data)?(source|split)|width|height|licen[sc]e|url|meta(data)?|index"
    r"|(image|doc|question|sample|uu?)?id"
)
# Columns by which other trainers and benchmarks change the prompt, the media or the loss.
UNSUPPORTED = {
    r"choices|options|candidates|(option|choice)[a-e\d]": "belongs in the question",
    r"hint|context|passage": "belongs in the question",
    r"objects": "fills placeholders such as <bbox>; write the boxes out as the model spells them",
    r"tools|functions|toolcalls|functioncall": "describes tools, which are not supported",
    r"audios?|audiopath": "holds sound, which is not supported",
    r"(image|img|video)\d+": "holds one more image; list them all under 'images'",
    r"(chosen|rejected)(response|messages)?": "holds a preference, which --task dpo trains on",
    r"chosen\w*|rejected\w*|(positive|negative)messages": "holds a preference, not an answer",
    r"(sample)?weight|loss(scale|weight|mask)?|completionmask|traindetail": "weights the loss",
    r"reasoning(content)?|thinking|chattemplatekwargs": "changes the text of the conversation",
    r"(min|max)pixels|resized\w+": "changes the media, which flags do here",
    r"nframes|video(start|end)": "changes the media, which flags do here",
}


def plain(name: str) -> str:
    """Column names match whatever their case, spaces and underscores."""
    return re.sub(r"[\s_-]", "", name).casefold()


def why_unsupported(name: str) -> str | None:
    for pattern, reason in UNSUPPORTED.items():
        if re.fullmatch(pattern, plain(name)):
            return reason
    return None


@dataclass
class Reading:
    """How to read the rows of one source, and what was noticed in them."""

    root: str = ""  # image paths are relative to this folder
    root_is_given: bool = False  # by --image-root, which overrules a sheet's own
    columns: dict[str, str] = field(default_factory=dict)  # role -> column, for unusual names
    fields: tuple[str, ...] = ()  # columns that each hold the answer to one question
    prompts: tuple[str, ...] = ()  # for captions, which come without a question
    sheet: bool = False  # cells hold text only, and unknown columns are fields
    confined: tuple[str, ...] = ()  # if any, image paths may not leave these folders
    parse: Parser | None = None  # a task's own format
    ignored: tuple[str, ...] = ()  # columns and keys that the user has set aside
    skip_empty_cells: bool = False
    record_format: str = DEFAULT_RECORD_FORMAT
    schemas: dict[str, Any] = field(default_factory=dict)  # of its records, by their question
    knows_schemas: bool = False  # see records.py
    notes: Counter[str] = field(default_factory=Counter)
    unread: set[str] = field(default_factory=set)  # keys with a value that nothing uses
    layouts: dict[tuple[str, ...], Layout] = field(default_factory=dict)

    def ignores(self, name: str) -> bool:
        return plain(name) in map(plain, self.ignored)

    def layout(self, names: tuple[str, ...]) -> Layout:
        """Rows mostly share their names, so this is worked out once."""
        if names not in self.layouts:
            wanted = [name for name in names if not self.ignores(name)]
            ours = self.answer_sheet_columns(wanted)
            self.layouts[names] = self.find_layout(without_role(ours, wanted)) | ours
        return self.layouts[names]

    def answer_sheet_columns(self, names: list[str]) -> Layout:
        if not self.sheet:
            return {}
        roles = {TO_CHECK: "marks", IMAGE_FOLDER: "folder"}
        return {roles[name.lower()]: [name] for name in names if name.lower() in roles}

    def find_layout(self, names: list[str]) -> Layout:
        layout = self.by_name(names)
        guesses = not self.parse and not self.fields
        if guesses:
            self.add_partners(layout, names)
        has_media = layout["image"] or layout["video"]
        has_text = any(layout.get(role) for role in (*TEXT_ROLES, "donut"))
        if self.sheet and has_media and not has_text:
            self.add_fields(layout, names)
        elif guesses:
            self.refuse_doubtful_text(layout, names)
        layout["unused"] = without_role(layout, names)
        if guesses:
            layout["unsupported"] = [name for name in layout["unused"] if why_unsupported(name)]
            lettered = [name for name in layout["unused"] if name in ("A", "B", "C", "D", "E")]
            if len(lettered) > 1:  # the choices of MMBench and its kind
                layout["unsupported"] += lettered
        return {role: columns for role, columns in layout.items() if columns}

    def by_name(self, names: list[str]) -> Layout:
        by_plain = {plain(name): name for name in names}
        named = [*self.columns.values(), *self.fields]
        for name in named:
            if plain(name) not in by_plain:
                raise BadRow(f"there is no column {name!r}; the columns are {', '.join(names)}")
        free = by_plain.keys() - set(map(plain, named))
        layout = {}
        for role, usual_names in ROLES.items():
            layout[role] = [by_plain[name] for name in usual_names if name in free]
        for role, name in self.columns.items():
            layout[role] = [by_plain[plain(name)]]
        if "image" in self.columns and "video" not in self.columns:
            layout["video"] = []
        if "video" in self.columns and "image" not in self.columns:
            layout["image"] = []
        layout["fields"] = [by_plain[plain(name)] for name in self.fields]
        return layout

    def add_partners(self, layout: Layout, names: list[str]) -> None:
        """Give their roles to the names that have one only beside a partner."""

        def unclaimed(*wanted: str) -> list[str]:
            return [name for name in without_role(layout, names) if plain(name) in wanted]

        if not layout["messages"] and not layout["texts"]:
            questions = layout["question"] or unclaimed(*QUESTION_BESIDE_ANSWER)
            answers = layout["answer"] or unclaimed(*ANSWER_BESIDE_QUESTION)
            others = set(without_metadata(without_role(layout, names))) - {*questions, *answers}
            if self.sheet and others and not layout["question"] and not layout["answer"]:
                return  # 'Prefix' and 'Suffix' are fields here, like their neighbours
            if questions and answers:
                if layout["caption"] and not layout["answer"]:
                    answers = answers + layout["caption"]  # either could be it: both must agree
                    layout["caption"] = []
                layout["question"] = questions
                layout["answer"] = answers
            elif not questions and not layout["answer"] and not layout["caption"]:
                layout["donut"] = unclaimed("groundtruth")
        if layout["question"]:
            layout["input"] = unclaimed("input")
            layout["history"] = unclaimed("history")
        if layout["question"] or layout["messages"]:
            layout["desirable"] = unclaimed("label", "ktotag")

    def add_fields(self, layout: Layout, names: list[str]) -> None:
        """In a sheet without questions, each column but those that find the page is a field."""
        layout["image"] = layout["image"][:1]
        layout["video"] = layout["video"][:1]
        for role in DOUBTFUL_FIELDS.values():
            for name in layout[role]:
                if role not in self.columns and plain(name) in DOUBTFUL_FIELDS:
                    raise BadRow(
                        f"the column {name!r} could be a field to read, or the row's {role}; "
                        f"list the fields with --fields, or pass --columns {role}={name} or "
                        f"--ignore-columns {name}"
                    )
        used = {*layout["image"][:1], *layout["video"][:1]}
        used |= {*layout["page"], *layout["id"], *layout["system"]}
        layout["fields"] = [name for name in names if name not in used]

    def refuse_doubtful_text(self, layout: Layout, names: list[str]) -> None:
        """Beside other columns, 'text' is as often a question or a field as it is the answer."""
        if layout["answer"] or layout["messages"] or layout["texts"] or "caption" in self.columns:
            return
        others = without_metadata(without_role(layout, names))
        if not layout["question"]:
            others += [name for name in layout["id"] if plain(name) == "questionid"]
        if [plain(name) for name in layout["caption"]] == ["text"] and others:
            name = layout["caption"][0]
            raise BadRow(
                f"beside {', '.join(map(repr, others))}, the column {name!r} may not be a caption; "
                f"pass --columns caption={name}, --columns question=NAME answer=NAME, or --fields"
            )


def without_role(layout: Layout, names: list[str]) -> list[str]:
    taken = {name for columns in layout.values() for name in columns}
    return [name for name in names if name not in taken]


def without_metadata(names: list[str]) -> list[str]:
    return [name for name in names if not METADATA.fullmatch(plain(name))]
