import re
import subprocess
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from autotune.cli import init
from autotune.config.search_space import load_search_space
from autotune.config.shipped import shipped_spaces
from autotune.config.yaml_files import parse_yaml
from autotune.outside.verl.launch_script import read_launch
from autotune.outside.verl.shell_script import follow
from autotune.outside.verl.starting_space import space_from_script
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
    assert space.parameters["actor.mini_batch_size"].choices == [32, 64, 128]
    assert [path.name for path in Path().iterdir()] == ["search_space.yaml"]


def test_where_the_script_is_silent_verls_defaults_hold():
    space = space_of(written(LAUNCH + "actor_rollout_ref.model.lora_rank=32"))
    own = space.base
    assert (own.data.batch_size, own.actor.mini_batch_size, own.epochs) == (1024, 256, 30)
    assert (own.kl.coef, own.model.lora_alpha, own.eval.greedy) == (0, 16, True)
    assert list(space.parameters) == ["critic.lr", "actor.mini_batch_size"]
    assert own.actor.lr == "auto"


@pytest.mark.parametrize(
    "text",
    [
        """a='x  y'; b="$a"z; c=; show $b "$b" '$b' \\$b "" $c "$c" a\\ b a#b # c""",
        'a=(1 "2 3"\n # 4\n 5); a+=(6); show "${a[@]}" ${a[@]} "${a[*]}" $a "x${a[@]}y"',
        'e=; show ${u:-a b} "${u:-"a b"}" ${e-x} ${e:-y} ${u:=z} $u ${e:+p} ${u:+q} "$@" ${1:-one}',
        "n=6; export m=$((n * 2 + $n / 4)); show $m $(( (m - 1) % 5 )) $((2 ** 10)) $((7 / 2))",
        "case b in\n a) x=1;;\n b|c)\n x=2\n ;;\n *) x=3;;\nesac\nshow $x",
        "d=gpu; n=; case $d in gpu) n=8;; (npu) n=16;; esac; case $n in 8) m=1\nesac; show $n $m",
        "x=0; case $1 in a) case b in b) x=1;; esac;; *) y=2;; esac; show $x $y",
        "cat >/dev/null <<-'END'\nshow 'no\n\tEND\nshow yes \\\n  more 2>&1 | cat",
        "x=1; x=2 true; show $x",
        'if [[ -z "$unset" && ( a == b ) ]]; then x=1; fi; x=2; show $x done',
        "a=1; for k in 1 2; do b=$k; done; f() { c=1; }; declare -a d=(1 2); show $a ${d[@]}",
        "a=x b=y; show f=[$a,$b] p=$a/$b.c",
    ],
)
def test_words_come_out_as_bash_makes_them(text):
    show = "show() { printf '%s\\0' \"$@\"; }\n"
    real = subprocess.run(["bash", "-c", show + text], capture_output=True, text=True, check=True)
    (ours,) = [one.words for one in follow(text) if one.words[0].text == "show"]
    assert [word.text for word in ours[1:]] == real.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (("\n", "\r\n"), "utf-8-sig"),
        (("\n", "\r\n"), "utf-16"),
        (("\n", "  \n"), "utf-8"),
    ],
)
def test_a_script_saved_another_way_gives_the_same_space(change, encoding):
    clean = space_from_script(written(SCRIPT.read_text()))
    assert space_from_script(written(SCRIPT.read_text().replace(*change), encoding)) == clean


@pytest.mark.parametrize(
    "text",
    [
        "for x in 1 2; do :; done",
        "x=1; for k in 1 2; do x=$((x + 1)); done",
        "x=1; k=1; for _ in 1 2; do if [ $k = 2 ]; then x=2; fi; k=2; done",
        "x=1; y=1; for _ in 1 2; do x=$y; y=2; done",
        "x=1; f() { return; x=2; }; f",
        "f() { x=2; }; x=1; f",
        "function f\n{ x=2; }; x=1; f",
        "x=1; if [ a = a ]; then x=2; fi",
        "x=1; false &&\n x=2",
        "if false; then : ${x:=1}; fi; x=${x:-2}",
        "x=1; case $(date) in a) ;; *) x=2;; esac",
        "x=1; k=a; for _ in 1 2; do case $k in b) x=2;; esac; k=b; done",
        "x=1; unset x",
        "x=1; (x=2)",
        "x=1; ((x++))",
        "x=1; eval x=2",
        "x=1; read x",
        "x=$(echo 1)",
        "x=$((-7 / 2))",
        "a=(1 2); x=${a[1]}",
        "set -- 1 2; shift; x=${1:-3}",
    ],
)
def test_a_value_that_we_cannot_be_sure_of_must_be_filled_in(text):
    assert list(read_launch(written(f"{text}\n{LAUNCH} data.seed=$x")).unknowable) == ["seed"]


def test_overrides_that_a_loop_adds_keep_their_keys():
    text = f"a=(kl.coef=1); for k in data.seed=1; do a+=($k); done; {LAUNCH} ${{a[@]}}"
    job = read_launch(written(text))
    assert (list(job.settings), list(job.unknowable)) == (["kl.coef"], ["seed"])


def test_nothing_is_run_and_what_only_running_could_tell_must_be_filled_in():
    text = f"""d=$(touch ran); n=1; e=2; more=()
    case $d in gpu) n=8;; *) n=16;; esac
    if grep -q x y; then more+=(data.seed=3 data.max_prompt_length=9); fi
    {LAUNCH} actor_rollout_ref.model.path=$d trainer.n_gpus_per_node=$n trainer.total_epochs=$e \\
        "${{more[@]}}" trainer.experiment_name=$d"""
    space, notes = space_from_script(written(text))
    base = parse_yaml(space, "space")["base"]
    left_open = {key for key, value in base.items() if value == "???"}
    assert left_open == {"model.path", "workers", "seed", "data.max_prompt_tokens"}
    assert base["epochs"] == 2
    assert "Set `workers` under `base`: run.sh:4" in " ".join(notes)
    assert not Path("ran").exists()
    with pytest.raises(InputError, match="fill in"):
        space_of(Path("run.sh"))


@pytest.mark.parametrize("cut", ["##*/", "%.*", "/./_", ":1:2"])
def test_a_value_that_is_cut_out_of_another_must_be_filled_in(cut):
    job = read_launch(written(f"p=/a/b.c; {LAUNCH} actor_rollout_ref.model.path=${{p{cut}}}"))
    assert list(job.unknowable) == ["model.path"]


def test_verls_test_for_an_npu_comes_out_as_on_a_gpu():
    text = "D=${D:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}; N=\n"
    text += f"case $D in npu) N=16;; gpu) N=${{N:-8}};; esac; {LAUNCH} trainer.n_gpus_per_node=$N"
    assert space_of(written(text)).base.workers == 8


def test_what_we_cannot_do_is_refused_at_once_unless_it_is_named():
    script = written(LAUNCH + "data.image_key=images +my.key=1 --config-name=tools kl_coef=0.1")
    with pytest.raises(InputError, match=r"command: \[bash, run.sh") as refusal:
        init.command(script=script)
    names = re.findall(r"--ignore=(\S+)", str(refusal.value))
    init.command(script=script, ignore=names)
    base = load_search_space(Path("search_space.yaml")).base
    assert (set(base.ignore_keys), base.kl.coef) == ({"data.image_key", "my.key", "tools"}, 0.1)


@pytest.mark.parametrize("named", ["@conf/mine.yaml", "--config-path=conf --config-name mine"])
def test_a_config_file_lies_beneath_the_overrides(named):
    Path("conf").mkdir()
    Path("conf/mine.yaml").write_text(
        "defaults: [ppo_trainer, _self_]\ndata: {seed: 5, train_batch_size: 1}"
    )
    base = space_of(written(f"{LAUNCH} {named} data.train_batch_size=512")).base
    assert (base.seed, base.data.batch_size) == (5, 512)


def test_a_coefficient_without_its_switch_acts_and_says_so():
    script = written(LAUNCH + "algorithm.kl_ctrl.kl_coef=0.02 'trainer.project_name=[a,${b}'")
    assert "before 0.4" in " ".join(space_from_script(script)[1])
    assert space_of(script).base.kl.coef == 0.02


def test_prompts_stay_in_the_files_order_if_the_script_says_so():
    assert space_of(written(LAUNCH + "data.shuffle=False")).base.data.shuffle is False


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
        ("torchrun -m verl.trainer.sft_trainer data.train_files=a", "not verl's `main_ppo`"),
        ("if true; then " + LAUNCH, "`fi` is missing"),
        (f"f() {{ {LAUNCH} data.seed=$x; }}", "run.sh:1: verl is started inside a function"),
        (f"f() ( {LAUNCH} data.seed=$x )", "round brackets"),
        (f"if a; then {LAUNCH} data.seed=1; else {LAUNCH} data.seed=2; fi", "several branches"),
        (LAUNCH + "data.seed=1 \\\n # data.seed=2 \\\n data.shuffle=1", "run.sh:3: a comment"),
    ],
    ids=range(13),
)
def test_a_script_that_cannot_be_read_says_why(text, message):
    with pytest.raises(InputError, match=message):
        init.command(script=written(text))
    assert not Path("search_space.yaml").exists()


def test_the_help_lists_the_shipped_spaces():
    app = typer.Typer()
    app.command()(init.command)
    shown = CliRunner().invoke(app, ["--help"]).output
    assert [name for name in shipped_spaces() if name not in shown] == []


def test_init_copies_a_shipped_space_and_never_overwrites():
    with pytest.raises(InputError, match="quickstart"):
        init.command("quikstart")
    init.command()
    with pytest.raises(InputError, match="already exists"):
        init.command(script=SCRIPT)
    assert Path("search_space.yaml").read_text() == shipped_spaces()["quickstart"].read_text()
