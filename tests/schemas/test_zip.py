"""The ZIP schema alone, against zipfile."""

import io
import zipfile

import pytest

from tensorio.schemas import zip as pkzip
from tests.formats.npz.test_npz import Pipe

INNER = b"PK\5\6" + bytes(18)


@pytest.mark.parametrize("stream", [io.BytesIO, Pipe])
@pytest.mark.parametrize("zip64", [False, True])
@pytest.mark.parametrize("comment", [b"", b"c" * 65535], ids=len)
def test_an_archive_is_parsed_as_zipfile_reads_it_and_rebuilt(stream, zip64, comment):
    files = {"größe": b"text", "empty": b"", "inner.zip": INNER}
    with zipfile.ZipFile(out := stream(), "w") as file:
        file.comment = comment
        for name, contents in files.items():
            with file.open(name, "w", force_zip64=zip64) as member:
                member.write(contents)
    value = pkzip.File.parse(data := out.getvalue())
    infos = zipfile.ZipFile(io.BytesIO(data)).infolist()
    assert [(e.name.decode(), e.crc, e.offset) for e in value.directory] == [
        (i.filename, i.CRC, i.header_offset) for i in infos
    ]
    assert pkzip.File.build(value) == data
    members = pkzip.Members.parse(bytes(value.body))
    assert {member.name.decode(): bytes(member.contents) for member in members} == files
    assert pkzip.Members.build(members) == bytes(value.body)


def test_the_size_of_the_directory_follows_an_edit():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as file:
        file.writestr("a", b"text")
    value = pkzip.File.parse(out.getvalue())
    value.directory[0].comment = b"added"
    assert zipfile.ZipFile(io.BytesIO(pkzip.File.build(value))).getinfo("a").comment == b"added"
