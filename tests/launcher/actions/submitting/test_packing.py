import base64
import io
import json
import os
import sys
import tarfile

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from launcher.actions.submitting.packing import pack
from train_entry import InputError
from train_entry.storage import Location
from train_entry.storage.code_archive import MAX_BYTES, archive_name, make_importable


def tree(root, files):
    for name, text in files.items():
        Location(str(root / name)).write(text)
    return root


def test_what_is_packed(tmp_path):
    left_out = ["a.log", ".env", "sub/.env.local", "sub/big/x.py", "env/pyvenv.cfg", "runs/x/run.json", "top.bin"]
    packed = {".gitignore": "*.log\nbig/\n", "m.py": "", "sub/.gitignore": "!keep.log\r\n", "sub/keep.log": ""}
    tree(tmp_path, {".git/HEAD": "", ".gitignore": "/code/*.bin"})
    content = pack(tree(tmp_path / "code", packed | dict.fromkeys(left_out, "")))
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        assert archive.getnames() == list(packed)
    os.utime(tmp_path / "code/m.py", (0, 0))
    assert pack(tmp_path / "code") == content != pack(tree(tmp_path / "code", {"m.py": "changed"}))


def test_credentials_are_left_out_and_a_line_names_them(tmp_path, messages):
    pem = Ed25519PrivateKey.generate().private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    by_name = [".git-credentials", ".pypirc", ".kube/config", "sub/id_ed25519", "sub/.docker/config.json", "A.P12"]
    by_content = {"deploy_key": pem, "sub/account.json": json.dumps({"private_key": pem})}
    by_content["lab.yaml"] = "users:\n- user:\n    client-key-data: " + base64.b64encode(pem.encode()).decode()
    code = {"credentials.py": "", "huggingface/tokenizer.json": "", "keys.py": f'HEAD = "{pem.splitlines()[0]}"\n'}
    tree(tmp_path, code | by_content | dict.fromkeys(by_name, "hidden"))
    (tmp_path / "settings").symlink_to(tmp_path / ".kube/config")
    with tarfile.open(fileobj=io.BytesIO(pack(tmp_path))) as archive:
        assert archive.getnames() == list(code)
    (line,) = messages.messages
    assert all(name.removesuffix("/config") in line for name in [*by_name, *by_content, "settings"])


def test_too_much_and_links_that_lead_outside_are_refused(tmp_path):
    code = tree(tmp_path / "code", {"data.bin": ""})
    os.truncate(code / "data.bin", MAX_BYTES + 1)
    with pytest.raises(InputError, match=r"over the limit.*data\.bin"):
        pack(code)
    (code / "data.bin").unlink()
    with pytest.raises(InputError, match="has no files"):
        pack(code)
    (code / "key").symlink_to(tree(tmp_path, {"private": "x"}) / "private")
    with pytest.raises(InputError, match="key is a link"):
        pack(code)


def stored(content):
    file = Location(f"memory://code/{archive_name(content)}")
    file.write(content)
    return file


def test_an_archive_is_checked_against_its_name_and_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PODTRAIN_CODE_PATH", "")
    content = pack(tree(tmp_path, {"packed_module.py": "VALUE = 7"}))
    file = stored(content)
    file.write(content + b"x")
    with pytest.raises(InputError, match="not what `submit` stored"):
        make_importable(file, first=True)
    make_importable(stored(content), first=True)
    assert __import__("packed_module").VALUE == 7


@pytest.mark.parametrize(("name", "kind"), [("../outside.py", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)])
def test_an_archive_cannot_write_outside_its_folder(name, kind):
    content, member = io.BytesIO(), tarfile.TarInfo(name)
    member.type, member.linkname = kind, "elsewhere"
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    with pytest.raises(InputError, match="cannot unpack"):
        make_importable(stored(content.getvalue()), first=True)
