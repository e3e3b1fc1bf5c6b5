"""Logs in each form, against the transitions that were written into them."""

import io

import numpy as np
import pandas as pd
import pytest

import adpjax as adp

PAIRED = """x,y,action,reward,next_x,next_y,terminated,truncated
0,5,left,1.5,1,6,false,false
1,6,=right,2,2,7,true,false
3,8,left,3,4,9,false,true
"""
EPISODES = """episode,x,y,action,reward,terminated,truncated
a,0,5,left,1.5,0,0
a,1,6,=right,2,1,0
b,3,8,left,3,0,0
b,4,9,left,4,0,1
"""
STEPS = [
    ([0, 5], "left", 1.5, [1, 6]),
    ([1, 6], "=right", 2, None),
    ([3, 8], "left", 3, [4, 9]),
]


@pytest.fixture
def read(tmp_path):
    def from_text(text, **options):
        (tmp_path / "log.csv").write_text(text)
        return adp.io.read_log(tmp_path / "log.csv", **options)

    return from_text


def steps(log):
    data = log.transitions
    columns = data.observations, data.actions, data.rewards, data.next_observations, data.terminated
    return sorted(
        (now, log.actions[action], reward, None if ends else then)
        for now, action, reward, then, ends in zip(*(x.tolist() for x in columns), strict=True)
    )


FORMS = {
    "paired": PAIRED,
    "as saved": "\ufeffRun 7\n\n"
    + PAIRED.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "other spellings": PAIRED.replace("next_x,next_y", "Next X,y_next"),
    "nothing after the end": PAIRED.replace("2,7,true", ",,true"),
    "done": PAIRED.replace("terminated", "done").replace("false,true", "true,true"),
    "episodes": EPISODES,
    "last observations": EPISODES.replace("b,4,9,left,4,0,1", "b,4,9,,,,\na,2,7,,,,"),
    "flag on the last observation": EPISODES.replace("2,1,0", "2,0,0\na,2,7,,,1,0"),
    "an id used again": EPISODES.replace("b,", "a,") + "a,9,9,left,0,0,0\n",
    "shuffled": """step,episode,x,y,action,reward,terminated
        1,b,4,9,left,4,0
        1,a,1,6,=right,2,1
        0,b,3,8,left,3,0
        0,a,0,5,left,1.5,0""",
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_steps(read, text):
    log = read(text)
    assert (steps(log), log.features) == (STEPS, ("x", "y"))


REFUSED = [
    (PAIRED.replace("3,8", "3,"), "row 4: y is empty"),
    (PAIRED.replace("4,9", "4,NaN"), "row 4: next_y is 'NaN'"),
    (PAIRED.replace("3,8", "3,1e60"), "row 4: y is '1e60'"),
    (PAIRED.replace("left,3", ",3"), "row 4: action is empty"),
    (EPISODES.replace("left,3", "Left,3"), "row 4: action is 'Left', but other rows have 'left'"),
    (EPISODES.replace("left,3", "1.0,3").replace("left", "1"), "row 4: action is '1.0'"),
    (PAIRED.replace("1.5", "n/a"), "row 2: reward is 'n/a'"),
    (PAIRED.replace("next_y", "nxt_y"), "'y' with no partner"),
    (PAIRED.replace("next_", "new_"), "does not say what followed"),
    (PAIRED.replace("terminated,truncated", "done,note"), "real ending from a time limit"),
    (EPISODES.replace("terminated", "z"), "how its episodes end"),
    (EPISODES.replace("b,4,9,left", "b,4,9,"), "row 5: action is empty, but the row has a reward"),
    (FORMS["shuffled"] + "\n3,b,0,0,left,0,0", "row 6: step is .*3', but its episode lacks"),
    (FORMS["shuffled"] + "\n1,b,0,0,left,0,0", "row 6: step is .*1', which its episode already"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_fault_is_named_with_its_row(read, text, message):
    with pytest.raises(adp.ModelError, match=message):
        read(text)


def test_sorting_undoes_the_order_of_columns():
    log = adp.io.read_log(pd.read_csv(io.StringIO(PAIRED)).iloc[:, ::-1])
    assert log.features == ("y", "x")
    assert (steps(log.sorted()), log.sorted().features) == (STEPS, ("x", "y"))


def test_chosen_features_and_costs(read):
    log = read(EPISODES.replace("reward", "cost"), features=["y"], minimize=True)
    assert steps(log) == [
        ([5], "left", -1.5, [6]),
        ([6], "=right", -2, None),
        ([8], "left", -3, [9]),
    ]
    assert repr(log) == (
        "Log(3 transitions; features y; actions left, =right; ignored columns x; "
        "last rows without a next one, left out: 1)"
    )


def test_vectors_in_frames_parquet_and_arrays(tmp_path):
    flat = pd.read_csv(io.StringIO(PAIRED))
    arrays = {
        "observations": flat[["x", "y"]].to_numpy(),
        "next_observations": flat[["next_x", "next_y"]].to_numpy(),
        "actions": np.array(list(flat.action)),
        "rewards": flat[["reward"]].to_numpy(),
        "terminals": flat.terminated.to_numpy(float),
    }
    frame = pd.DataFrame({name: list(array) for name, array in arrays.items()})
    frame.to_parquet(tmp_path / "log.parquet")
    np.savez(tmp_path / "log.npz", **arrays)
    for source in flat, frame, tmp_path / "log.parquet", tmp_path / "log.npz":
        assert steps(adp.io.read_log(source)) == STEPS


def test_interleaved_episodes_match_a_grouped_shift():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"episode": random.integers(20, size=300), "x": np.arange(300.0)})
    frame = frame.assign(action=random.integers(3, size=300), reward=1.0)
    then = frame.groupby("episode").x.shift(-1)
    frame["terminated"] = then.isna() & (frame.episode % 2 == 0)
    expected = [
        ([row.x], row.action, 1, None if row.terminated else [then[row.Index]])
        for row in frame[then.notna() | frame.terminated].itertuples()
    ]
    assert steps(adp.io.read_log(frame)) == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer

    def create(name, action_space, actions):
        episodes = [
            EpisodeBuffer(
                observations={"at": np.float32([[0], [1], [2]]) + 10 * ends, "mode": [0, 1, 0]},
                actions=actions,
                rewards=[1.0, 2.0],
                terminations=[False, ends],
                truncations=[False, not ends],
            )
            for ends in (False, True)
        ]
        seen = spaces.Dict(at=spaces.Box(0, 20, (1,)), mode=spaces.Discrete(2))
        return minari.create_dataset_from_buffers(
            name, episodes, action_space=action_space, observation_space=seen, data_format="arrow"
        )

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = create("walk-v0", spaces.Discrete(3, start=-1), [1, -1])
    for source in dataset, "walk-v0", tmp_path / "walk-v0":
        assert steps(adp.io.read_minari(source)) == [
            ([0, 1, 0], 1, 1, [1, 0, 1]),
            ([1, 0, 1], -1, 2, [2, 1, 0]),
            ([10, 1, 0], 1, 1, [11, 0, 1]),
            ([11, 0, 1], -1, 2, None),
        ]
    with pytest.raises(adp.ModelError, match="discrete actions"):
        adp.io.read_minari(create("steer-v0", spaces.Box(0, 1, (1,)), np.float32([[0], [1]])))
