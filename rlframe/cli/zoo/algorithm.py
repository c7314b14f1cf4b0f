"""Telling which algorithm an RL Zoo file is for. The file does not say, so its name has to."""

import re

from rlframe.errors import UsageError

# RL Zoo's names, and ours. The entries of its old her.yml each name their own algorithm.
ALGORITHMS = {
    **{name: name for name in ("a2c", "ars", "crossq", "ddpg", "dqn", "her", "ppo", "qrdqn", "sac")},
    **{name: name for name in ("td3", "tqc", "trpo", "maskable_ppo", "recurrent_ppo")},
    "ppo_lstm": "recurrent_ppo",
}

# A word that turns one algorithm into another, wherever it stands in a name.
_VARIANTS = {
    r"mask|masks|masked|masking|maskable|actionmasks?": ("ppo", "maskable_ppo"),
    r"lstm|recurrent|rnn": ("ppo", "ppo_lstm"),
    r"qr|quantile": ("dqn", "qrdqn"),
}
# Words for methods that build on one of ALGORITHMS, and that it would only seem to train.
_OTHER_METHODS = (
    r"bc|c51|cql|discrete_?sac|sac_?discrete|double|dueling|droq|drq|gru|iqn|lag|lagrangian|noisy|per|"
    r"prioriti[sz]ed|rainbow|redq|rnd|icm|simba|transformer"
)


def algorithm_named_by(name: str) -> str:
    """For a file name such as ppo.yml, my-ppo.yml or ppo_mask_tuned.yaml. Refuses one that leaves doubt."""
    words = re.sub(r"[^a-z0-9]+", "_", name.lower())
    words = words.replace("recurrent_ppo", "ppo_lstm").replace("cross_q", "crossq")
    plain_names = "|".join(each for each in ALGORITHMS if "_" not in each)
    found = set(_whole_words(plain_names, words))
    if len(found) > 1:
        found.discard("her")  # sac_her.yml
    for pattern, (base, variant) in _VARIANTS.items():
        if _whole_words(pattern, words) and found:
            found = found - {base} | {variant}
    if len(found) != 1 or _whole_words(_OTHER_METHODS, words):
        raise UsageError(
            f"The name {name} does not say which algorithm it is for. "
            f"Add --algo with one of: {' '.join(sorted(ALGORITHMS))}"
        )
    return found.pop()


def _whole_words(pattern: str, words: str) -> list[str]:
    return re.findall(rf"(?<![a-z0-9])({pattern})(?![a-z0-9])", words)
