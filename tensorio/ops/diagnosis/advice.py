"""What to do about each kind of finding."""

ADVICE = {
    "git-lfs-pointer": "Run `git lfs pull` in the clone, or download the file itself",
    "html-page": "Check the address and any login, then download the file again",
    "gzip": "Unpack it with `gunzip`, or download it with `curl --compressed`",
    "truncated": "Download or copy the file again",
    "zero-filled": "Download or copy the file again",
    "line-endings": "Get the file again in binary mode; in Git, mark it `binary` in .gitattributes",
    "utf-8-replacement": "Get the file again, and read and write it as binary",
    "missing-file": "Check the name, and keep all files of a model together",
    "surplus-bytes": "Check that the files come from one export",
    "shard-order": "Give the shards their original names and order",
    "checksum": "Download or copy the file again",
    "malformed": "Export the model again, or fix what wrote it",
    "unknown-format": "Check that this is the model's entry file",
    "no-weights": "Save the model again, after gathering its weights if they are split over several devices",
    "shape-mismatch": "Check that both come from one save",
    "non-finite": "Look at the training run, or at the cast that made this file",
    "float16-overflow": "Keep this tensor in a wider type",
    "float16-underflow": "Keep this tensor in a wider type if such small values matter",
}
CUT_OR_WRONG = "If the file is smaller than its original, copy it again; if not, a count or a size in it is wrong"
MARKED = "was saved as text: a byte order mark shifts its values. Remove the first 3 bytes"
RENAME = "has exactly the size needed: if it is this model's, rename it"
UNPACK = "unpack that with `gunzip`"
LENIENT = "`strict=False` opens the model as it is"


def advised(cause: str, kind: str) -> str:
    """`cause`, followed by what to do unless it says so already."""
    usual = ADVICE.get(kind, "")
    is_said = any(advice in cause for advice in (usual, CUT_OR_WRONG, MARKED, RENAME, UNPACK, "strict=False"))
    return cause if is_said else f"{cause}. {usual}"
