"""Tables of transitions, from every kind of source, against answers worked out without adpjax."""

import io

import jax
import numpy as np
import pandas as pd
import pytest

import adpjax as adp
from adpjax.io import sources

pytestmark = pytest.mark.usefixtures("x64")

CLEAN = """state,action,next_state,probability,reward,terminated
007,wait,007,0.25,1200.5,false
007,wait,NA,0.75,-1,false
007,=sell,gone,1,3,true
NA,wait,NA,1,2.25,false
"""
VALUES = {"007": 100.0, "NA": 10.0, "gone": 0.0}
BACKUP = {
    ("007", "wait"): 0.25 * (1200.5 + 50) + 0.75 * (-1 + 5),
    ("007", "=sell"): 3,
    ("NA", "wait"): 2.25 + 5,
}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def file(tmp_path):
    def write(text, name="model.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def backup(model, values=VALUES):
    """Each allowed pair's Q-value by name, which shows everything that the model holds."""
    names = model.names
    q = np.asarray(adp.q_values(model, np.array([values[state] for state in names.states])))
    live = np.ones(len(q), bool) if model.terminal is None else ~np.asarray(model.terminal)
    return {
        (names.states[s], names.actions[names.places(np.full(len(q), a))[s]]): q[s, a]
        for s, a in np.argwhere(np.isfinite(q) & live[:, None])
    }


def each_line(change, text=CLEAN):
    return "".join(change(line) + "\n" for line in text.splitlines())


AS_SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "decimal commas": SEMICOLONS,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "quoted decimal commas": each_line(lambda x: '"' + x.replace(";", '","') + '"', SEMICOLONS),
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": each_line(lambda x: '"' + x.replace(",", '", "') + '"'),
    "headers": CLEAN.replace("state,action,next_state", " State,ACTION ,Next State"),
    "order": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "empty rows": CLEAN.replace("\nNA", "\n\n  \n,,,,,\n,,\nNA") + "\n\n",
    "title": "Pump model, by state and action\n\n" + CLEAN,
    "all at once": ("\ufeffsep=;\nPumpe;;;;;\n;;;;;\n" + SEMICOLONS + ";;;;;\n").replace(
        "\n", "\r\n"
    ),
    "capital flags": CLEAN.replace("true", "TRUE").replace("false", "FALSE"),
    "sparse flags": CLEAN.replace("true", "1").replace("false", ""),
    "done": CLEAN.replace("terminated", "done"),
    "other columns": each_line(lambda line: f'{line},"a, note",'),
    "minus sign": CLEAN.replace("-1", "\N{MINUS SIGN}1"),
    "no successor after the end": CLEAN.replace("gone", ""),
}


@pytest.mark.parametrize("text", AS_SAVED.values(), ids=AS_SAVED)
def test_files_as_people_save_them(file, text):
    assert backup(adp.io.read_model(file(text), 0.5)) == pytest.approx(BACKUP, rel=1e-14)


REFUSED = [
    (CLEAN.replace("0.75", "0.65"), r"row 2: .*state '007', action 'wait' sum to 0.9, .*: 2, 3"),
    ("Title\n\n" + CLEAN.replace("\nNA,wait,NA,1", "\n\n \nNA,wait,NA,x"), "row 9: probability"),
    (CLEAN.replace("0.75", "-0.75"), "row 3: probability is '-0.75'"),
    (CLEAN.replace("0.75", "75%"), "row 3: probability is '75%'"),
    (CLEAN.replace("2.25", ""), "row 5: reward is empty"),
    (CLEAN.replace("2.25", "nan"), "row 5: reward is 'nan'"),
    (CLEAN.replace("2.25", "inf"), "row 5: reward is 'inf'"),
    (CLEAN.replace("2.25", "-inf"), "row 5: state is 'NA', where every action is barred"),
    (CLEAN.replace("true", "false"), "row 4: next_state is 'gone', .* terminal"),
    (CLEAN.replace("wait,NA,0.75", "wait,gone,0.75"), "row 3: next_state is 'gone'"),
    (CLEAN.replace("wait,NA,0.75", "wait,,0.75"), "row 3: next_state is empty"),
    (CLEAN.replace("\nNA,", "\n,"), "row 5: state is empty"),
    (CLEAN.replace("true", "maybe"), "row 4: terminated is 'maybe'"),
    (CLEAN.replace("terminated", "terminted"), "'terminted'. Rename it 'terminated'"),
    (CLEAN.replace("terminated", "Reward"), "both 'reward' and 'Reward'"),
    (CLEAN.replace("probability", "chance"), "no column 'probability'"),
    (CLEAN.replace("reward", "cost"), "--minimize"),
    (CLEAN.replace("2.25", "2,25"), "row 5: expected 6 cells, but found 7"),
    (CLEAN.replace("1200.5", '"1,200"'), "row 2: reward is '1,200', but row 2 has '0.25'"),
    (SEMICOLONS.replace("1200,5", "1.200,5"), "row 2: reward is '1.200,5', which has a thousands"),
    (SEMICOLONS.replace("1200,5", "1.200"), "row 2 has '1.200'"),
    ("state;action;next_state;probability;reward\na;b;a;1;1.200\n", "row 2: .* thousands"),
    ('state,action,next_state,probability,reward\na,b,a,1,"1,200"\n', "row 2: .* thousands"),
    (each_line(lambda line: line + ",x").replace("true,x", 'true,"x'), "row 4: a quote"),
    (CLEAN.replace("NA", "Né").encode("cp1252"), "row 3: this is not UTF-8"),
    (CLEAN.encode("utf-16"), "not UTF-8"),
    (CLEAN.splitlines()[0], "no rows"),
    (CLEAN.splitlines()[0] + "\n\n,,,,,\n", "no rows"),
    ("", "is empty"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_fault_is_named_with_its_row(file, text, message):
    with pytest.raises(adp.ModelError, match=message):
        adp.io.read_model(file(text), 0.5)


def test_rows_are_counted_past_the_first_block(file):
    rows = b"state,action,next_state,probability,reward\n" + b"s" * 999 + b",a,s,1,0\n"
    text = rows + rows.splitlines(True)[1] * 5000
    for last, message in (b"\xe9,a,s,1,0", "not UTF-8"), (b"s,a,s,1,x", "reward"), (b"s", "cells"):
        with pytest.raises(adp.ModelError, match=f"row 5003: .*{message}"):
            adp.io.read_model(file(text + last), 0.5)


def test_other_sources_give_the_same_model(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"state": str}, keep_default_na=False)
    frame.to_parquet(tmp_path / "model.parquet")
    np.savez(tmp_path / "model.npz", **{name: np.array(list(x)) for name, x in frame.items()})
    for source in (
        frame,
        frame.astype(object),
        frame.astype({"state": "category", "next_state": "category"}),
        frame.set_index(["state", "action"]),
        tmp_path / "model.parquet",
        tmp_path / "model.npz",
    ):
        assert backup(adp.io.read_model(source, 0.5)) == pytest.approx(BACKUP)
    frame.index += 10
    frame.loc[12, "reward"] = np.nan
    with pytest.raises(adp.ModelError, match="DataFrame, row 12: reward is empty"):
        adp.io.read_model(frame, 0.5)


@pytest.mark.parametrize("seed", range(3))
def test_random_tables_match_a_loop_over_their_rows(tmp_path, seed):
    random = np.random.default_rng(seed)
    states = ["1", "01", "1.0", "é", 'say "hi"', "a,b", "two\nlines", "None", "-"]
    rows = [
        (state, action, random.choice(states), chance, random.normal(), random.random() < 0.3)
        for state in states
        for action in random.choice(["x", "X", "y;z"], 2, replace=False)
        for chance in random.dirichlet(np.ones(3))
    ]
    values = dict(zip(states, random.normal(size=len(states)), strict=True))
    expected = dict.fromkeys((row[:2] for row in rows), 0)
    for state, action, after, chance, cost, ends in rows:
        expected[state, action] += chance * (-cost + 0.9 * values[after] * (not ends))
    frame = pd.DataFrame(rows, columns=CLEAN.splitlines()[0].split(","))
    frame.sample(frac=1, random_state=seed).to_csv(tmp_path / "model.csv")
    model = adp.io.read_model(tmp_path / "model.csv", 0.9, minimize=True)
    assert backup(model, values) == pytest.approx(expected, abs=1e-12)


def test_whole_numbers_keep_their_order_and_type():
    frame = pd.DataFrame(
        {"state": [10, 2, 0], "action": [1, 0, 0], "next_state": [2.0, 0.0, np.nan]}
    ).assign(probability=1, reward=1, terminated=[0, 0, 1])
    names = adp.io.read_model(frame, 0.5).names
    assert (names.states.tolist(), names.actions.tolist()) == ([0, 2, 10], [0, 1])


def test_both_spellings_of_an_accent_are_one_state(file):
    model = adp.io.read_model(file(CLEAN.replace("NA", "é", 2).replace("NA", "e\u0301")), 0.5)
    assert model.names.states.tolist() == ["007", "é", "gone"]


def test_an_infinite_cost_bars_an_action(file):
    model = adp.io.read_model(file(CLEAN.replace("1,3,true", "0,-inf,true")), 0.5)
    assert backup(model).keys() == BACKUP.keys() - {("007", "=sell")}


def test_actions_named_after_places_take_no_square_table(tmp_path):
    places = np.arange(3000)
    frame = pd.DataFrame({"state": np.repeat(places, 2), "probability": 1})
    frame["next_state"] = (frame.state + np.tile([1, 7], 3000)) % 3000
    frame = frame.assign(action=frame.next_state.map("to {}".format), cost=np.tile([5, 1], 3000))
    adp.io.save(tmp_path / "roads.npz", adp.io.read_model(frame, 0.5, minimize=True))
    model = adp.io.load(tmp_path / "roads.npz")
    assert model.shape == (3000, 2)
    table = adp.io.policy_table(adp.solve(model), model)
    assert table.action.tolist() == [f"to {(place + 7) % 3000}" for place in places]
    np.testing.assert_allclose(table.value, 2)


def test_a_second_reading_compiles_nothing(file):
    traces = []
    first_reward = jax.jit(lambda model: traces.append(1) or model.rewards[1, 0])
    for reward in 2.25, 4.0:
        assert (
            first_reward(adp.io.read_model(file(CLEAN.replace("2.25", str(reward))), 0.5)) == reward
        )
    assert len(traces) == 1


def test_large_input_is_refused_before_it_is_read(file, tmp_path, monkeypatch):
    with file("").open("r+b") as hollow:
        hollow.truncate(sources.MAX_BYTES + 1)
    with pytest.raises(adp.ModelError, match="limit is 2 GiB"):
        adp.io.read_model(tmp_path / "model.csv", 0.5)
    monkeypatch.setattr(sources, "MAX_CELLS", 23)
    monkeypatch.setattr(sources, "MAX_BYTES", 10_000)
    pd.read_csv(io.StringIO(CLEAN)).to_parquet(tmp_path / "model.parquet")
    np.savez_compressed(tmp_path / "model.npz", transitions=np.zeros(10_000))
    for source in tmp_path / "model.parquet", tmp_path / "model.npz", pd.DataFrame(np.eye(5)):
        with pytest.raises(adp.ModelError, match="the limit is"):
            adp.io.read_model(source, 0.5)


@pytest.mark.parametrize("name", ["model.parquet", "model.npz", "model.xlsx"])
def test_a_file_that_is_not_what_it_is_called(file, name):
    with pytest.raises(adp.ModelError, match="is not a"):
        adp.io.read_model(file(CLEAN, name), 0.5)


MOVES = "from,a,to,p\n0,0,0,0.5\n0,0,1,0.5\n0,1,1,1\n1,0,0,1\n"
EARNINGS = "s,a,r\n1,0,-2.5\n0,0,5\n0,1,1\n"


@pytest.mark.parametrize(
    "change",
    [
        str,
        lambda text: text.partition("\n")[2],
        lambda text: "Title\n" + text.replace(",", ";").replace(".", ","),
    ],
)
def test_mdpsolver_files(file, change):
    model = adp.io.read_mdpsolver(file(change(MOVES)), file(change(EARNINGS), "r.csv"), 0.5)
    assert backup(model, {"0": 4, "1": 8}) == {("0", "0"): 8, ("0", "1"): 5, ("1", "0"): -0.5}


@pytest.mark.parametrize(
    ("earnings", "message"),
    [
        (EARNINGS.replace("0,1,1\n", ""), "model.csv, row 4: state '0', action '1' is not in"),
        (EARNINGS + "0,0,6\n", "r.csv, row 5: .* already has a reward"),
        (EARNINGS + "1,1,6\n", "r.csv, row 5: .* no transitions"),
        (EARNINGS + "2,0,6\n", "r.csv, row 5: state is '2'"),
        (EARNINGS.replace("s,a,r", "action,s,r"), "the order must be"),
        (MOVES, "has 4 columns"),
    ],
)
def test_mdpsolver_files_must_agree(file, earnings, message):
    with pytest.raises(adp.ModelError, match=message):
        adp.io.read_mdpsolver(file(MOVES), file(earnings, "r.csv"), 0.5)


def test_mdpsolver_reads_its_files_as_we_do(file):
    mdpsolver = pytest.importorskip("mdpsolver")
    moves, earnings = file(MOVES), file(EARNINGS, "r.csv")
    peer = mdpsolver.model()
    peer.mdp(discount=0.9, rewardsFromFile=str(earnings), tranMatFromFile=str(moves))
    peer.solve(algorithm="pi", tolerance=1e-10, parallel=False)
    q = adp.q_values(adp.io.read_mdpsolver(moves, earnings, 0.9), peer.getValueVector())
    np.testing.assert_allclose(q.max(1), peer.getValueVector(), atol=1e-6)


def test_arrays_in_each_layout(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "model.npz"
    p, r, v = random.dirichlet(np.ones(3), (3, 2)), random.normal(size=(3, 2)), np.arange(3.0)
    successors = np.broadcast_to(np.arange(3), p.shape)
    for arrays in (
        {"transitions": p, "rewards": r},
        {"successors": successors, "probabilities": p, "rewards": r},
        {"P": p, "R": r},
        {"P": p.swapaxes(0, 1), "R": np.broadcast_to(r.T[..., None], (2, 3, 3))},
    ):
        np.savez(path, **arrays, discount=0.9)
        np.testing.assert_allclose(adp.q_values(adp.io.read_model(path), v), r + 0.9 * p @ v)
        costs = adp.io.read_model(path, 0.5, minimize=True)
        np.testing.assert_allclose(adp.q_values(costs, v), -r + 0.5 * p @ v)
    for arrays, message in (
        ({"P": np.ones((2, 2, 2)) / 2, "R": r[:2]}, "may be"),
        ({"transitions": p, "rewards": r, "ends": [0, 0, 1]}, "holds .* ends"),
        ({"transitions": np.array([p, None], object), "rewards": r}, "Python objects"),
    ):
        np.savez(path, **arrays)
        with pytest.raises(adp.ModelError, match=message):
            adp.io.read_model(path, 0.9)
