"""The evaluator against real bash, and what it refuses."""

import contextlib
import random
import re

import pytest

from pipeline.launch.script import parse_script
from pipeline.spec.errors import InputError
from pipeline.workflows.script import read_script
from tests.launch.plans import SCRIPTS, run_bash

LAUNCH = "torchrun t.py --num-layers 2"
FORMS = [
    ("A=1; B=2 C=3; export D=4 E", "$A ${B}x $C$D $A/$B/c $A-$B.$C-y"),
    ("A=", '${A:-a} ${A-b} ${U:-"c"} ${U:=d} $U ${U:+e $U} ${A:+f} "${V:-g h}" ${V:-${U}i}'),
    ('A="x  y"; B=\'$A "z"\'', '$A "$A" $B "$B" a\\ b "" \'\' "a\\"b\\$c\\d" $\'e\''),
    ('A=(a "b c" # no\n d); A+=(e); A[1]+=x', '"${A[@]}" ${A[@]} "${A[*]}" ${#A[@]} $A ${A[-1]} ${A[@]:1:2}'),
    ("A=(); B=(x y); i=1", '"${A[@]}" "p${B[@]}q" ${B[i]} ${B[$i-1]} ${A[@]+"${A[@]}"} ${B[@]+"${B[@]}"}'),
    ("declare -A L=([7B]=32 [x]=1); L[big]=80; S=7B", "${L[$S]} ${L[big]}"),
    ("P=/a/b.c.sh; N=P", "${P##*/} ${P%.*} ${P%%.*} ${P#*/} ${P/b/x} ${P//./_} ${#P} ${P:1:3} ${P^^} ${!N}"),
    ("A=7; let A+=1 B=A*2; ((A++)); declare -i C=A+1; D=$[A*2]; E=$((10#08))", "$A $B $C $D $E"),
    ("set -- a b c; shift", '"$@" $# $1 ${3:-z} "${@:2}"'),
    ("f() { local A=2; B=$A$1; return; B=0; }; A=1; f x; function g { C=3; }; g", "$A $B $C"),
    ("A=1; (A=2); A=3 true; echo | A=4; { B=5; }", "$A $B"),
    ("for ((i=0;i<4;i++)); do [ $i = 1 ] && continue; [ $i = 3 ] && break; A+=$i; done", "$A"),
    ("A=1; while [ $A -lt 100 ]; do A=$((A*2)); done; until true; do A=0; done", "$A"),
    ("set -- -t 4 x; while (($#)); do case $1 in -t|--tp) T=$2; shift 2;; *) shift;; esac; done", "$T"),
    ('if [ -n "$U" ]; then A=1; elif ! test a = b -o 1 -gt 2; then A=2; else A=3; fi', "$A"),
    ('A=0 B=0; [ -n $U ] && A=1; [[ -n $U || ( 12 =~ ^[0-9]+$ && ab != "b" ) ]] && B=1', "$A $B"),
    ('A=0; [ "$U" = 1 ] || A=1; false && A=2 || B=3', "$A $B"),
    ("cat > part.sh <<'E'\nA=5\nE\nsource ./part.sh; eval 'B=${A}'\"$A\"", "$B"),
    ("A=$(cat <<-E\n\tx $((1+1))\n\tE\n); echo if then fi done } > /dev/null", "$A"),
    ("printf -v A '%s-%03d%%' x 7; printf -v B '%s,' 1 2 3; printf -v C '%3s|%s' a", '$A $B "$C"'),
    ("L=(0 1); A=$(IFS=,; echo \"${L[*]}\"); B=`echo a  b`; C=$(printf 'x%s\\n' 1)", '$A "$B" "$C"'),
    ("A=1", "a 2>&1 b \\\n  c\\\nd # e"),
    ("", "a \\\n# the flags below are cut off \\\n : b"),
]


def arguments(code):
    return [word.string for word in parse_script(code, "t.sh", {}).command.arguments]


def bash_arguments(code, folder):
    (folder / "t.sh").write_text(code)
    return run_bash("t.sh", folder)[0][1:]


@pytest.mark.parametrize(("setup", "words"), FORMS)
def test_words_expand_as_in_bash(setup, words, tmp_path):
    code = f"{setup}\n{LAUNCH} {words}\n"
    assert arguments(code) == bash_arguments(code, tmp_path)


@pytest.mark.parametrize(
    "code",
    [
        f"A=1; export B=2; bash -c '{LAUNCH} ${{A:-no}} $B $1' x y",
        f"A=1; bash <<E\nB=2\n{LAUNCH} $A \\$B\nE",
        f"A=1; cat > inner.sh <<E\n{LAUNCH} $A \\$1\nE\nbash inner.sh 2",
        f'C=({LAUNCH} "a b"); A=1 exec "${{C[@]}}"',
        f'C="{LAUNCH}"; echo $C > /dev/null; $C --x &\nwait',
        f"while true; do {LAUNCH} && break; done",
        f'if [ -z "$DATA" ]; then DATA=x; fi; if [ -d . ]; then {LAUNCH} $DATA; else {LAUNCH} $DATA; fi',
    ],
)
def test_the_command_is_found_inside_other_shells(code, tmp_path):
    assert arguments(code) == bash_arguments(code, tmp_path)


def expression(rng, depth):
    if not depth:
        return rng.choice(["A", "$B", "${A}", "0", "1", "7", "-3", "!A", "010", "0x1f"])
    left, right = expression(rng, rng.randrange(depth)), expression(rng, depth - 1)
    sign = rng.choice(["+", "-", "*", "<", ">=", "==", "!=", "&&", "||", "&", "|", "^", "? 5 :"])
    plain = f"{left} {sign} {right}"
    return rng.choice(
        [plain, plain, f"({plain})", f"$(( {plain} ))", f"({left}) / 3", f"{left} % 4", f"({left}) ** 2"]
    )


def test_random_arithmetic_equals_bash(tmp_path):
    rng = random.Random(1)
    code = f"A=6 B=-11\n{LAUNCH} " + " ".join(f"$(( {expression(rng, 4)} ))" for _ in range(500))
    assert arguments(code) == bash_arguments(code, tmp_path)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (f'A=1\nB="open\n{LAUNCH}', 'line 2: this is not valid shell: the " is never closed'),
        (f"A=1\nif true; then\n{LAUNCH}", "line 2: this is not valid shell"),
        (f"A=1\n\ncase $A in\n1) B=1\n{LAUNCH}", "line 3: this is not valid shell"),
        (f"A=1\nA=(a b\n{LAUNCH}", "line 2: this is not valid shell: the array"),
        (f"\ncat <<E\n{LAUNCH}", "line 2: this is not valid shell: no line closes"),
        (f'\nC="{LAUNCH} \'a"\neval "$C"', "line 2: this is not valid shell"),
        ("# torchrun\n\naccelerate launch sft.py --config a.yaml\n", "line 3: no Megatron-style"),
        ("", "no Megatron-style"),
        (f"# a\r{LAUNCH}\r", "bare carriage return"),
        (f"A=1\nexit 0\n{LAUNCH}", "line 2: the script stops here"),
        (f"for n in 1 2; do\n{LAUNCH} --seed $n\ndone", "line 2: the script launches several different jobs"),
        (f"if [ $1 = a ]; then {LAUNCH}\nelse {LAUNCH} --bf16; fi", "lines 1 and 2.*--set 1=VALUE"),
        ("A=aaaaaaaa\n" + "A=$A$A\n" * 40 + LAUNCH, "past the limit of 16 MiB"),
        (f"A=1\nfi\n{LAUNCH}", "line 2: this is not valid shell: 'fi' is out of place"),
        ("A=" + "a" * 100_000 + "\n" + "A=$A$A\n" * 10 + LAUNCH, "line 9: .* 16 MiB"),
        ("A=(a b)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 40 + LAUNCH, "past the limit"),
        (f"\nwhile true; do A=1; done\n{LAUNCH}", "line 2: .* past the limit"),
        (f"f() {{ f; f; }}\nf\n{LAUNCH}", "too deeply"),
        (f"A='eval $A'; eval $A\n{LAUNCH}", "too deeply"),
        ("A=" + "${B:-" * 5000 + "}" * 5000, "too deeply"),
        ("[ -f a ] && A=1\n" * 60_000, "line 5001: .* more than the limit of 5,000 branches"),
        ("#" * (2**20 + 1), "the limit is 1,048,576 bytes"),
        ("\x7fELF\0\0\1\2\3", "not a text file"),
    ],
    ids=lambda value: re.sub(r"\W+", " ", value[:30]),
)
def test_refusals_name_the_place(code, message, tmp_path):
    (tmp_path / "t.sh").write_text(code)
    with pytest.raises(InputError, match=message):
        read_script(tmp_path / "t.sh")


def test_a_long_list_of_data_sets_is_no_hostile_expansion():
    code = "D=\n" + 'D="$D 0.1 /data/shard"\n' * 1500 + f"{LAUNCH} --data-path $D"
    assert len(arguments(code)) == 3 + 2 * 1500


def test_nothing_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.sh").write_text(f"touch a; B=$(touch b)`touch c`; echo > d; cat <(touch e)\n{LAUNCH} $B")
    assert read_script(tmp_path / "t.sh").layers == 2
    assert [path.name for path in tmp_path.iterdir()] == ["t.sh"]


@pytest.mark.parametrize("path", sorted(SCRIPTS.iterdir()), ids=lambda path: path.name)
def test_damaged_scripts_are_read_or_refused_but_never_crash(path, tmp_path):
    rng, outcomes = random.Random(path.name), set()
    marks = [*"\"'`$(){}[]<>|&;\\\n#=!*-0 ", "$((", "${", "[[ ", "<<", "for ", "case ", "fi", "é", "--", ""]
    for _ in range(60):
        code = path.read_text()
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(code))
            code = code[:at] + rng.choice(marks) + code[at + rng.choice([0, 0, 1, 20]) :]
        (tmp_path / "t.sh").write_text(code)
        job = None
        with contextlib.suppress(InputError):
            job = read_script(tmp_path / "t.sh")
        outcomes.add(job is None)
    assert outcomes == {True, False}
