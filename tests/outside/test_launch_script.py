import subprocess
from pathlib import Path

import pytest

from autotune.cli import init
from autotune.config.search_space import load_search_space, shipped_spaces
from autotune.integrations.verl.launch_script import read_launch, space_from_script
from autotune.integrations.verl.shell_script import Script
from trainer.errors import InputError

SCRIPT = Path(__file__).with_name("scripts") / "grpo.sh"
LAUNCH = "python3 -m verl.trainer.main_ppo "


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(text, encoding="utf-8"):
    Path("run.sh").write_bytes(text.encode(encoding))
    return Path("run.sh")


def space_of(path):
    init.command(script=path)
    return load_search_space(Path("search_space.yaml"))


def test_the_scripts_own_config_runs_first_inside_every_range():
    space = space_of(SCRIPT)
    own = space.baselines()["yours"]
    assert (own.algorithm, own.rollout.n, own.epochs, own.workers) == ("grpo", 5, 15, 8)
    assert (own.data.batch_size, own.actor.mini_batch_size, own.actor.lr) == (256, 64, 2e-6)
    assert (own.kl.placement, own.kl.coef, own.kl.loss_coef) == ("loss", 0.002, None)
    assert own.rollout.max_response_tokens == 2048
    assert own.reward.function_kwargs == {"strict": True}
    assert len(own.data.train) == 2
    assert space.parameters["actor.lr"].low < 2e-6 < space.parameters["actor.lr"].high
    assert space.parameters["actor.mini_batch_size"].values == (32, 64, 128)
    assert [path.name for path in Path().iterdir()] == ["search_space.yaml"]


def test_where_the_script_is_silent_verls_defaults_hold():
    space = space_of(written(LAUNCH + "actor_rollout_ref.model.lora_rank=32"))
    own = space.base
    assert (own.data.batch_size, own.actor.mini_batch_size, own.epochs) == (1024, 256, 30)
    assert (own.kl.coef, own.model.lora_alpha, own.eval.greedy) == (0, 16, True)
    assert list(space.parameters) == ["actor.lr", "critic.lr", "actor.mini_batch_size"]


@pytest.mark.parametrize(
    "text",
    [
        """a='x  y'; b="$a"z; c=; show $b "$b" '$b' \\$b "" $c "$c" a\\ b a#b # c""",
        'a=(1 "2 3"\n # 4\n 5); a+=(6); show "${a[@]}" ${a[@]} "${a[*]}" ${a[1]} $a "x${a[@]}y"',
        'e=; show ${u:-a b} "${u:-"a b"}" ${e-x} ${e:-y} ${u:=z} $u ${e:+p} ${u:+q} "$@" ${1:-one}',
        "p=/a/b.c.d; show ${p##*/} ${p#*/} ${p%.*} ${p%%.*} ${p/./_} ${p//./_}",
        "n=6; export m=$((n * 2 + $n / 4)); show $m $(( (m - 1) % 5 )) $((2 ** 10)) $((-7 / 2))",
        "x=2; if [ $x -gt 2 ]; then y=a; elif [[ $x == 2 ]]; then y=b; else y=c; fi; show $y",
        'x=; [ -z "$x" ] && x=a || x=b; [ -z "$x" ] && y=a || y=b; show $x $y',
        "case b in\n a) x=1;;\n b|c)\n x=2\n ;;\n *) x=3;;\nesac\nshow $x",
        "if false; then if true; then x=1; else x=2; fi; else x=3; fi; show $x",
        "cat >/dev/null <<-'END'\nshow 'no\n\tEND\nshow yes \\\n  more 2>&1 | cat",
        "main() {\n local x=1\n show $x\n}\nmain",
        "x=1; x=2 true; show $x",
    ],
)
def test_words_come_out_as_bash_makes_them(text):
    show = "show() { printf '%s\\0' \"$@\"; }\n"
    real = subprocess.run(["bash", "-c", show + text], capture_output=True, text=True, check=True)
    (ours,) = [command for command in Script(text).commands if command[0].text == "show"]
    assert [word.text for word in ours[1:]] == real.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (("\n", "\r\n"), "utf-8-sig"),
        (("\n", "\r\n"), "utf-16"),
        (("\n", "  \n"), "utf-8"),
        (("    data.truncation", "    # data.seed=1 \\\n    data.truncation"), "utf-8"),
    ],
)
def test_a_script_saved_another_way_gives_the_same_space(change, encoding):
    clean = space_from_script(written(SCRIPT.read_text()))
    assert space_from_script(written(SCRIPT.read_text().replace(*change), encoding)) == clean


def test_nothing_is_run_and_what_only_running_could_tell_is_named():
    text = "if grep -q x y; then n=4; else n=2; fi\n" + LAUNCH
    text += "actor_rollout_ref.model.path=$(touch ran) actor_rollout_ref.rollout.n=$n +my.key=1"
    _, notes = space_from_script(written(text))
    assert not Path("ran").exists()
    for part in ("Set `model.path`", "n (line 1)", "`my.key`"):
        assert part in " ".join(notes)


def test_a_coefficient_without_its_switch_acts_and_says_so():
    script = written(LAUNCH + "algorithm.kl_ctrl.kl_coef=0.02 'trainer.project_name=[a,${b}'")
    assert "before 0.4" in " ".join(space_from_script(script)[1])
    assert space_of(script).base.kl.coef == 0.02


def test_a_job_inside_quotes_is_found():
    text = f'n=3\nsrun bash -c "{LAUNCH} \\\n actor_rollout_ref.rollout.n=$n"'
    assert read_launch(written(text)).settings["actor_rollout_ref.rollout.n"].value == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo hello", "passes verl no overrides"),
        (LAUNCH + "data.seed=1 \\\n data.train_bach_size=8", "run.sh:2.*data.train_batch_size"),
        (LAUNCH + "\\\n data.train_batch_size=many", "run.sh:2.*integer"),
        ("\n" + LAUNCH + "data.train_files='a", "never closed.*line 2"),
        ("a=xxxxxxxxxx\n" + "a=$a$a$a$a\n" * 30, "the limit"),
        ("a=" + "$(" * 5000, "too deeply"),
        ("#" * 300_000, "the limit"),
    ],
    ids=range(7),
)
def test_a_script_that_cannot_be_read_says_why(text, message):
    with pytest.raises(InputError, match=message):
        init.command(script=written(text))
    assert not Path("search_space.yaml").exists()


def test_init_copies_a_shipped_space_and_never_overwrites():
    with pytest.raises(InputError, match="quickstart"):
        init.command("quikstart")
    init.command()
    with pytest.raises(InputError, match="already exists"):
        init.command(script=SCRIPT)
    assert Path("search_space.yaml").read_text() == shipped_spaces()["quickstart"].read_text()
