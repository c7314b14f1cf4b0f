"""Exporting a policy as one ONNX file, which maps raw observations to the env's actions.

The file has no hidden state. Each input NAME that has an output next_NAME is the policy's memory, and is zero
at the start of an episode.
"""

import copy
import io
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from rlframe.algos.masks import best_legal_actions
from rlframe.envs.hybrid import Part, leaves_of
from rlframe.envs.spaces import action_scaling, choices_of, is_integer_box, parts_of, start_of
from rlframe.envs.vec_wrappers import vec_wrappers
from rlframe.errors import RunError, UsageError
from rlframe.policy.agent import Agent

ACTION, MASKS = "action", "action_masks"

_OPSET = 17
_LSTM = ("lstm_hidden", "lstm_cell")
_BATCHES, _STEPS = (24, 1), 6
_TOLERANCE = 1e-4  # as a share of an action's range
_MOST_TIES = 0.02  # the share of discrete actions that rounding may tip the other way


@dataclass(frozen=True)
class GraphInput:
    """The shape and type of an input of the graph, without the batch axis."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_state: bool = False

    def zeros(self, rows: int) -> np.ndarray:
        return np.zeros((rows, *self.shape), self.dtype)


def action_names(agent: Agent) -> list[str]:
    """The outputs that hold the action. A hybrid action has one for each part, such as action_gear."""
    return (
        ["_".join(map(str, (ACTION, *part.path))) for part in agent.hybrid.parts]
        if agent.hybrid
        else [ACTION]
    )


def export_policy(agent: Agent, metadata: dict[str, str]) -> tuple[bytes, dict[str, GraphInput], int]:
    """Returns the file's content, its inputs, and the number of actions that were checked against `agent`."""
    import onnx

    graph = _Graph(agent).eval()
    outputs = [
        *action_names(agent),
        *(f"next_{name}" for name, spec in graph.input_specs.items() if spec.is_state),
    ]
    first_values = {part.name: start_of(part.space) for part in graph.parts.values()} | {MASKS: True}
    example = tuple(
        torch.from_numpy(
            np.full((2, *spec.shape), 0 if first_values.get(name) is None else first_values[name], spec.dtype)
        )
        for name, spec in graph.input_specs.items()
    )
    # The check below covers what tracing warns of.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            torch.onnx.export(
                graph,
                example,
                file := io.BytesIO(),  # type: ignore[arg-type]
                input_names=list(graph.input_specs),
                output_names=outputs,
                dynamic_axes={name: {0: "batch"} for name in (*graph.input_specs, *outputs)},
                opset_version=_OPSET,
                dynamo=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise RunError(
                f"This policy uses something that ONNX cannot express: {str(error).splitlines()[0]}"
            ) from None
    model = onnx.load_from_string(file.getvalue())
    onnx.helper.set_model_props(model, metadata)
    content = model.SerializeToString()
    used = {each.name for each in model.graph.input}  # a network may leave a key of a Dict unread
    inputs = {name: spec for name, spec in graph.input_specs.items() if name in used}
    return content, inputs, _check_against_agent(content, graph, agent)


class _Graph(torch.nn.Module):
    """`Agent.predict` as a torch module, which can be traced."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.policy, self._model = agent.model.policy, agent.model
        self.observation_space, self._action_space = agent.raw_spaces
        self._hybrid = agent.hybrid
        layers = reversed(list(vec_wrappers(agent.wrappers_for(1))))
        wrappers = {base: each for each in layers for base in type(each).__mro__}
        self.all_parts = {
            key: _ObservationPart(key, space, wrappers)
            for key, space in parts_of(self.observation_space).items()
        }
        self.parts = {key: part for key, part in self.all_parts.items() if key not in agent.critic_only_keys}
        specs = [pair for part in self.parts.values() for pair in part.input_specs.items()]
        policy: Any = self.policy
        if agent.model.is_recurrent:
            depth, _, width = policy.lstm_hidden_state_shape
            memory = GraphInput((depth, width), np.dtype(np.float32), is_state=True)
            specs += [(name, memory) for name in _LSTM]
        if agent.model.uses_action_masks:
            specs.append((MASKS, GraphInput((int(choices_of(self._action_space).sum()),), np.dtype(bool))))
        self.input_specs = dict(specs)
        names = [*(name for name, _ in specs), *action_names(agent)]
        if len(set(names)) < len(names):
            raise UsageError(
                "A key of the observations or actions has the same name as another input or output of the "
                f"ONNX file, such as {ACTION}. Rename the key."
            )

    def observe(self, inputs: dict[str, torch.Tensor]) -> tuple[Any, dict[str, torch.Tensor]]:
        """Returns the network's input, and the frame stacks for the next step."""
        state: dict[str, torch.Tensor] = {}
        seen = {key: part.observe(inputs, state) for key, part in self.parts.items()}
        return seen.get(None, seen), state

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs, policy = dict(zip(self.input_specs, tensors, strict=True)), self.policy
        seen, state = self.observe(inputs)
        if self._model.is_recurrent:
            memory = tuple(inputs[name].transpose(0, 1) for name in _LSTM)
            starts = torch.zeros_like(memory[0][0, :, 0])
            actions, memory = policy._predict(seen, memory, starts, deterministic=True)  # type: ignore[misc,call-arg,arg-type]
            state |= {name: each.transpose(0, 1) for name, each in zip(_LSTM, memory, strict=True)}
        elif MASKS in inputs and self._model.off_policy:
            actions = best_legal_actions(self._model, seen, inputs[MASKS], deterministic=True)
        else:
            masks = {"action_masks": inputs[MASKS]} if MASKS in inputs else {}
            actions = policy._predict(seen, deterministic=True, **masks)
        if self._hybrid:
            played = [_part_of_hybrid(actions, part) for part in self._hybrid.parts]
        else:
            played = [self._to_env_actions(actions)]
        return *played, *(state[name] for name in self.input_specs if name in state)

    def _to_env_actions(self, actions: torch.Tensor) -> torch.Tensor:
        space = self._action_space
        actions = actions.reshape(-1, *space.shape or ())
        if isinstance(self._model.action_space, spaces.Box):
            return self._continuous(actions, self._model.action_space)
        is_zero_based = start_of(self._model.action_space) is None and start_of(space) is not None
        return actions.long() + torch.as_tensor(start_of(space)) if is_zero_based else actions.long()

    def _continuous(self, actions: torch.Tensor, seen: spaces.Box) -> torch.Tensor:
        """Scales and clips as SB3's `predict` and `to_env_actions` do. `seen` is the model's action space."""
        low, high, factor, offset = (
            torch.from_numpy(np.asarray(each, np.float32))
            for each in (seen.low, seen.high, *action_scaling(seen))
        )
        if self.policy.squash_output:
            actions = low + 0.5 * (actions + 1) * (high - low)
        actions = torch.minimum(torch.maximum(actions, low), high) * factor + offset
        own: Any = self._action_space
        low, high = (torch.from_numpy(np.asarray(bound, np.float32)) for bound in (own.low, own.high))
        actions = torch.minimum(torch.maximum(actions, low), high)
        return actions.round().to(getattr(torch, own.dtype.name)) if is_integer_box(own) else actions


def _part_of_hybrid(rows: torch.Tensor, part: Part) -> torch.Tensor:
    """As `Part.env_actions`."""
    space = part.space
    values = rows[:, part.columns].reshape(-1, *space.shape)
    if part.choices:
        return values.long() + torch.as_tensor(space.start)
    low, high = (torch.from_numpy(np.asarray(bound, np.float32)) for bound in (space.low, space.high))
    values = torch.minimum(torch.maximum(low + (values + 1) / 2 * (high - low), low), high)
    return values.round().to(getattr(torch, space.dtype.name)) if is_integer_box(space) else values


class _ObservationPart:
    """Stacks, transposes and normalises the observation, or one key of a Dict, as SB3's wrappers do."""

    def __init__(self, key: str | None, space: spaces.Space, wrappers: dict[type, Any]) -> None:
        self.name, self._stack = key or "observation", "stack" if key is None else f"stack_{key}"
        self.space, self._axis = space, None
        self.input_specs = {self.name: GraphInput(space.shape or (), np.dtype(space.dtype))}
        shape = space.shape
        if stacker := wrappers.get(VecFrameStack):
            stacking = stacker.stacked_obs.sub_stacked_observations[key] if key else stacker.stacked_obs
            shape = parts_of(stacker.observation_space)[key].shape or ()
            self._axis = 1 if stacking.channels_first else len(shape)
            self.input_specs[self._stack] = GraphInput(shape, np.dtype(space.dtype), is_state=True)
        transposer = wrappers.get(VecTransposeImage)
        self._is_transposed = transposer and parts_of(transposer.observation_space)[key].shape != shape
        normalizer, self.moments = wrappers.get(VecNormalize), None
        if normalizer and normalizer.norm_obs:
            self.moments = normalizer.obs_rms if key is None else normalizer.obs_rms.get(key)
            self._epsilon, self._clip = normalizer.epsilon, normalizer.clip_obs

    def observe(self, inputs: dict[str, torch.Tensor], state: dict[str, torch.Tensor]) -> torch.Tensor:
        values = inputs[self.name]
        if (start := start_of(self.space)) is not None:
            values = values.long() - torch.as_tensor(start)
        if (axis := self._axis) is not None:
            newest, depth = (self.input_specs[name].shape[axis - 1] for name in (self.name, self._stack))
            older = inputs[self._stack].narrow(axis, newest, depth - newest)
            values = state[self._stack] = torch.cat([older, values], axis)
        if self._is_transposed:
            values = values.permute(0, 3, 1, 2)
        return values if self.moments is None else self._normalised(values, self.moments)

    def _normalised(self, values: torch.Tensor, moments: Any) -> torch.Tensor:
        """Subtracts the mean in two float32 parts to keep its precision. Few runtimes have float64."""
        values = values if values.dtype == torch.float64 else values.float()
        mean = torch.from_numpy(np.asarray(moments.mean, np.float64))
        coarse = mean.to(values.dtype)
        centred = (values - coarse).float() - (mean - coarse).float()
        scale = torch.from_numpy(np.asarray(1 / np.sqrt(moments.var + self._epsilon), np.float32))
        return (centred * scale).clamp(-self._clip, self._clip)

    def sample(self, rows: int, generator: np.random.Generator) -> np.ndarray:
        """Test observations. With statistics they resemble those of training, and some need clipping."""
        space = copy.deepcopy(self.space)
        space.seed(int(generator.integers(2**31)))
        drawn = np.array([space.sample() for _ in range(rows)])
        if drawn.dtype.kind != "f":
            return drawn
        if self.moments is None:  # the space's bounds may be huge
            moderate = np.where(np.abs(drawn) < 1e4, drawn, generator.normal(size=drawn.shape))
            return moderate.astype(drawn.dtype)
        newest = (..., *(slice(-size, None) for size in space.shape or ()))
        spread = generator.normal(size=drawn.shape) * generator.choice([1, 1, 1, 20], drawn.shape)
        return (self.moments.mean[newest] + np.sqrt(self.moments.var[newest]) * spread).astype(drawn.dtype)


def _check_against_agent(content: bytes, graph: _Graph, agent: Agent) -> int:
    """Raises unless onnxruntime and the agent agree on made-up episodes. Returns the number of actions."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    generator, space, errors = np.random.default_rng(0), agent.raw_spaces[1], []
    parts = agent.hybrid.parts if agent.hybrid else [Part((), space, slice(None))]
    for rows in _BATCHES:
        inputs = {name: spec.zeros(rows) for name, spec in graph.input_specs.items()}
        agent.reset()
        for _ in range(_STEPS):
            raw = {key: part.sample(rows, generator) for key, part in graph.all_parts.items()}
            inputs |= {part.name: raw[key] for key, part in graph.parts.items()}
            masks: Any = {MASKS: _random_masks(rows, space, generator)} if MASKS in inputs else {}
            expected, _ = agent.predict(copy.deepcopy(raw.get(None, raw)), **masks)
            inputs |= masks
            _check_observations(graph, inputs, agent)
            outputs = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
            names = [each.name.removeprefix("next_") for each in session.get_outputs()]
            inputs |= list(zip(names, outputs, strict=True))[len(parts) :]
            compared = zip(outputs, leaves_of(expected, parts), (part.space for part in parts), strict=False)
            errors += list(np.transpose([_errors(*each) for each in compared]))
    shares = np.mean(~(np.array(errors) <= _TOLERANCE), axis=0)
    wrong = shares.max()
    if (shares > [0 if _is_continuous(part.space) else _MOST_TIES for part in parts]).any():
        raise RunError(
            f"The ONNX file gave other actions than rlframe.load for {wrong:.0%} of the trials, so "
            "it was not written. A network that branches on its input in Python, computes in NumPy, keeps "
            "state or draws random numbers cannot be exported. Nor can env.vec_wrappers that change actions."
        )
    return len(errors)


def _random_masks(rows: int, space: spaces.Space, generator: np.random.Generator) -> np.ndarray:
    """Masks in which each part of an action has at least one legal choice."""
    choices = choices_of(space)
    masks = generator.random((rows, choices.sum())) < 0.7
    legal = np.cumsum(choices) - choices + generator.integers(choices, size=(rows, len(choices)))
    np.put_along_axis(masks, legal, True, axis=1)
    return masks


def _is_continuous(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and not is_integer_box(space)


def _errors(actions: np.ndarray, expected: np.ndarray, space: Any) -> np.ndarray:
    """For each row, the largest error as a share of the action's range."""
    if actions.shape != expected.shape:
        return np.full(len(expected), np.inf)
    scale = np.ones(())
    if _is_continuous(space):
        # Huge bounds would make any error look small, so the action's own size limits the scale.
        half_range = space.high.astype(np.float64) / 2 - space.low.astype(np.float64) / 2
        scale = 2 * np.clip(half_range, 1e-9, 100 * (1 + np.abs(expected)))
    errors = np.abs(actions.astype(np.float64) - expected) / scale
    return errors.reshape(len(expected), -1).max(axis=1)


def _check_observations(graph: _Graph, inputs: dict[str, np.ndarray], agent: Agent) -> None:
    """Compares the network's inputs, since a policy may take the same action for all test observations."""
    seen, _ = graph.observe({name: torch.from_numpy(each) for name, each in inputs.items()})
    ours, theirs = (each if isinstance(each, dict) else {None: each} for each in (seen, agent.last_seen))
    for key in (ours.keys() | theirs.keys()).difference(agent.critic_only_keys):
        is_alike = key in ours and key in theirs and ours[key].shape == theirs[key].shape
        if not (is_alike and np.allclose(ours[key].numpy(), theirs[key], rtol=1e-4, atol=1e-4)):
            raise UsageError(
                "env.vec_wrappers change the observations in Python, which cannot go into an ONNX file. "
                "Do that in env.wrappers instead, so that the file takes what those give."
            )
