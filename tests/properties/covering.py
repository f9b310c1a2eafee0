"""Draws one option for each choice, at random or so that every allowed pair of options occurs."""

import itertools
import random


def _completed(choices, allows, call, rng, wanted=frozenset()):
    """`call` with the other choices made, or `None`. It prefers `wanted` pairs."""
    call = dict(call)
    for name in rng.sample([x for x in choices if x not in call], len(choices) - len(call)):
        options = rng.sample(list(choices[name]), len(choices[name]))
        gains = {x: sum(frozenset([(name, x), y]) in wanted for y in call.items()) for x in options}
        ranked = sorted(options, key=gains.get, reverse=True)
        call[name] = next((x for x in ranked if allows({**call, name: x})), None)
        if call[name] is None:
            return None
    return call


def random_call(choices, allows, seed):
    """`allows` says whether some of the choices go together."""
    rng = random.Random(seed)
    attempts = (_completed(choices, allows, {}, rng) for _ in itertools.count())
    return next(filter(None, attempts))


def pairs_in(options):
    return {frozenset(x) for x in itertools.combinations(options, 2) if x[0][0] != x[1][0]}


def covering_calls(choices, allows, seed):
    """Calls that cover the pairs, and the allowed pairs that no whole call could hold."""
    rng = random.Random(seed)
    options = [(name, x) for name in choices for x in choices[name]]
    pairs = sorted(filter(lambda x: allows(dict(x)), pairs_in(options)), key=sorted)
    rng.shuffle(pairs)
    # The pairs of the longest lists are the last to be covered by chance, so they lead.
    pairs.sort(key=lambda pair: -min(len(choices[name]) for name, _ in pair))
    wanted, calls = set(pairs), []
    for pair in pairs:
        if pair in wanted:
            attempts = (_completed(choices, allows, sorted(pair), rng, wanted) for _ in range(30))
            if call := next(filter(None, attempts), None):
                calls.append(call)
                wanted -= pairs_in(call.items())
    return calls, wanted
