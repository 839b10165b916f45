"""What happens to the replicas and the database. All settings are the defaults, so a lease is five seconds."""

import random
import time

from tests.faults.support import frozen


def kill(postgres, replica, dice):
    replica.kill()
    replica.start()


def terminate(postgres, replica, dice):
    assert replica.stop() == 0
    replica.start()


def freeze(postgres, replica, dice):
    with frozen(replica):
        time.sleep(dice.uniform(1, 9))


def restart_database(postgres, replica, dice):
    postgres.stop()
    time.sleep(dice.uniform(0, 7))
    postgres.start()


def inflict(postgres, replicas, progress, seed):
    dice, inflicted, deck = random.Random(seed), [], []
    try:
        while len(inflicted) < progress.faults:
            deck = deck or dice.sample([kill, terminate, freeze, restart_database], 4)
            # Half of this fault's share of the runs has started, so the rest meet it.
            due = progress.runs * (len(inflicted) + dice.uniform(0.3, 0.7)) / progress.faults
            deadline = time.monotonic() + 60
            while progress.runs_started < due:
                assert time.monotonic() < deadline, "the users have stopped"
                time.sleep(0.02)
            fault = deck.pop()
            fault(postgres, dice.choice(replicas), dice)
            inflicted.append(fault.__name__)
            progress.faults_done += 1
    finally:
        progress.faults_done = progress.faults
    return inflicted
