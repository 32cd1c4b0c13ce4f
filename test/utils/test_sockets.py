from chitu.utils.sockets import KEY_VARIABLE, Sockets


def test_the_key_file_is_made_once_for_its_user_alone(tmp_path, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    Sockets(str(file := tmp_path / "new" / "key"))
    key = file.read_text()
    Sockets(str(file))
    assert (file.read_text(), file.stat().st_mode & 0o777) == (key, 0o600) and len(key) > 60
    assert list(file.parent.iterdir()) == [file]
