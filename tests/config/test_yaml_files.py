import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autotune.config.yaml_files import MAX_BYTES, dump_yaml, parse_yaml, read_yaml
from trainer.errors import InputError

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(10**9), 10**9)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.sampled_from(["1e-5", "off", "null", "010", "", "a: b", "1:30", "<<", "2026-01-01"])
    | st.text(max_size=8)
)


@given(st.dictionaries(st.text(min_size=1, max_size=5), scalars | st.lists(scalars, max_size=3)))
def test_what_is_dumped_reads_back_the_same(data):
    assert parse_yaml(dump_yaml(data), "f") == data


def test_what_is_dumped_means_the_same_in_the_older_yaml():
    values = [1e-5, 1e20, "off", "Yes", "1:30", "a?b", "010", "2026-01-01", "="]
    data = {"list": values} | {f"key{index}": value for index, value in enumerate(values)}
    assert yaml.safe_load(dump_yaml(data)) == data


def test_scalars_mean_what_people_mean():
    text = "a: 1e-5\nb: off\nc: 010\nd: 1E+3\ne: 10_000\nf: '3'\ng: .5\nh:"
    expected = {
        "a": 1e-5,
        "b": "off",
        "c": 10,
        "d": 1e3,
        "e": 10_000,
        "f": "3",
        "g": 0.5,
        "h": None,
    }
    assert parse_yaml(text, "f") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings_and_line_ends_change_nothing(tmp_path, encoding):
    path = tmp_path / "c.yaml"
    path.write_bytes("# café\r\nname: né\r\nsteps: 3\r\n".encode(encoding))
    assert read_yaml(path) == {"name": "né", "steps": 3}


def test_json_with_tabs_and_merge_keys_are_read():
    assert parse_yaml('{\n\t"steps": 3\n}', "f") == {"steps": 3}
    assert parse_yaml("a: &x {p: 1, q: 2}\nb: {<<: *x, q: 3}", "f")["b"] == {"p": 1, "q": 3}


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "more than 20,000 values"),
        ("a: " + "[" * 5000, "nested deeper"),
        ("a: &a [*a]", "nested deeper"),
        ("a: !!python/object/apply:os.getcwd []", "not allowed"),
        ("a: 1\nb: 2\na: 3", "c.yaml:3: `a` is already set"),
        ("a:\n\tb: 1", "c.yaml:2: not valid YAML.*spaces"),
        ("- 1", "key: value"),
        ("\0\1\2", "not a text file"),
        ("#" * (MAX_BYTES + 1), "larger than"),
    ],
    ids=range(9),
)
def test_bad_files_are_refused_with_the_cause(tmp_path, text, message):
    path = tmp_path / "c.yaml"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        read_yaml(path)
