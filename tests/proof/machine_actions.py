"""What the state machine may do next. Each action is the method of `Hosts` with its name."""

from hypothesis import strategies as st

from tests.proof.machine_model import SCRIPTS

SEATS = ((0, 2), (1, 2), (0, 1), (1, 1))  # each client's host and protocol version

seats = st.integers(0, len(SEATS) - 1)
picks = st.sampled_from([0, 0, 0, 1, 2])  # counted back from the newest
paces = st.sampled_from(["at once", "after a round trip", "after a commit"])
scripts = st.sampled_from(SCRIPTS)
choices = st.sampled_from(["allow_once", "reject_once", None, "not-offered"])
places = st.integers(0, 1)  # also the seats of the v2 clients

# Each action's weight and arguments. As rules of their own, most would be left out of each run.
ACTIONS = {
    "prompt": (10, seats, scripts, picks, paces),
    "prompt_on_both_hosts": (2, scripts, picks),
    "steer": (4, places, scripts, picks, paces),
    "rewind": (3, seats, picks, picks, paces),
    "retry": (3, places, picks, paces),
    "answer": (6, st.lists(st.tuples(seats, choices), min_size=1, max_size=4)),
    "release": (3,),
    "attach": (4, seats, picks, st.booleans(), paces),
    "stall_or_read_again": (2, seats),
    "withdraw": (2, picks),
    "cancel": (1, seats, picks, paces),
    "close": (2, seats, picks, paces),
    "drop": (2, seats, st.booleans()),
    "new": (1, seats),
    "fork": (1, seats, picks, paces),
    "delete": (1, seats, picks, seats),
    "restart": (2, places, st.sampled_from(["stop", "stop", "stop", "crash", *range(1, 9)])),
}
actions = st.sampled_from([name for name, row in ACTIONS.items() for _ in range(row[0])]).flatmap(
    lambda name: st.tuples(st.just(name), *ACTIONS[name][1:])
)
