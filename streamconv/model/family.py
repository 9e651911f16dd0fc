"""How one `model_type` of transformers spells the roles and the architecture."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypedDict, Unpack

from msgspec import Struct
from msgspec.structs import replace

from streamconv.model import classifiers, config_keys
from streamconv.model.architecture import Architecture
from streamconv.model.block import Block, Kinds
from streamconv.model.classifiers import Scored
from streamconv.model.roles import EMBEDDING, Parameter, Role
from streamconv.model.rules import Rule, StoredTensor, bind
from streamconv.model.settings import Config, Derived, Dialect, Key, Settings

# A role's module, or several whose rows are stored together, and the name or the rule that they are stored under.
Names = Mapping[str | tuple[str, ...], str | Rule]
# Given the config and the names of the stored tensors, returns the config with the settings that those names imply.
Completion = Callable[[Config, Collection[str]], Config]


class BridgeImport(Struct, frozen=True, kw_only=True):
    """What Megatron-Bridge's own import of a family writes, besides the model's settings. Fields have Bridge's names.

    `config_class` is the class of the model's config. It has a `builder`, or else it is a provider.
    """

    config_class: str = "megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig"
    builder: str = "megatron.bridge.models.gpt.gpt_builder.GPTModelBuilder"
    fields: Mapping[str, object] = {}  # its choices of kernels and for training
    transformer_class: str = "megatron.bridge.models.transformer_config.TransformerConfig"  # within a builder's config
    from_config: Mapping[str, str] = {}  # fields that a key of the Hugging Face config replaces, if it is there
    layer_keys: str = "stacked"  # layers that differ are separate in any case
    has_converter: bool = True  # without one, Bridge builds the model from its plain classes and has no import
    section_classes: Mapping[str, str] = {}  # the class of each field that is a config of transformers
    inner_fields: tuple[str, ...] = ()  # those that its transformer's config has, and other builders' outer one
    with_experts: "BridgeImport | None" = None  # where it has other classes for a model with experts

    def or_with_experts(self, other: "BridgeImport") -> "BridgeImport":
        return replace(self, with_experts=other)

    def of(self, arch: Architecture) -> "BridgeImport":
        return self.with_experts if self.with_experts and arch.has_experts else self

    def having(self, **fields: object) -> "BridgeImport":
        return replace(self, fields={**self.fields, **fields})


class Changes(TypedDict, total=False):
    """The fields of a Family."""

    model_type: str
    architecture: str
    headless: str
    since: tuple[int, int] | None
    formats: tuple[str, ...]
    bridge: BridgeImport | None
    blocks: Kinds
    settings: Settings
    only: Mapping[str, object]
    inert: tuple[str, ...]
    noted: Mapping[str, object]
    base: str
    other_bases: tuple[str, ...]
    modules: Names
    layers: str
    layer: Names
    tower: Callable[[Any], Names] | None
    tower_globs: tuple[str, ...]
    renames: Mapping[str, str]
    text_form: "Family | None"
    head: str
    other_heads: tuple[str, ...]
    classifiers: Mapping[Scored, str]
    has_score_bias_key: bool
    other_modules: tuple[Names, ...]
    other_layer: tuple[Names, ...]
    prediction_prefix: Callable[[int, str], str] | None
    copies: Mapping[str, str]
    unstored: Callable[[Any], Mapping[Role, Role | None]]
    stale: tuple[str, ...]
    is_copied_unchecked: bool
    complete_config: Completion
    caveat: Callable[[Any], str]


class Family(Struct, frozen=True, kw_only=True, dict=True):
    """The config keys and tensor names of one `model_type` of transformers.

    `modules` and `layers` are named within `base`, and `layer` within `layers`.
    """

    model_type: str
    architecture: str
    headless: str = ""  # the class without the head, where --hf-class may choose it
    since: tuple[int, int] | None = None  # the release that first shipped it
    formats: tuple[str, ...] = ("megatron", "megatron-dist")  # those that it is proved in, besides Hugging Face's
    bridge: BridgeImport | None = None  # for a family that is proved in Megatron-Bridge too
    blocks: Kinds = ()  # its own kinds, besides those that ship. Its settings say which blocks each layer has
    settings: Settings
    only: Mapping[str, object] = {}  # keys that change the logits in ways that no setting holds: their harmless values
    inert: tuple[str, ...] = ()  # keys that cannot change the logits
    noted: Mapping[str, object] = {}  # keys that matter only to training or serving: their usual values
    base: str
    other_bases: tuple[str, ...] = ()
    modules: Names
    layers: str
    layer: Names
    tower: Callable[[Any], Names] | None = None  # the whole names of an architecture's vision tower
    tower_globs: tuple[str, ...] = ()  # these match all of its towers' names, and no others
    # Other beginnings of names, each with the one that it is read as. The longest holds. A copy keeps them, unchecked.
    renames: Mapping[str, str] = {}
    text_form: "Family | None" = None  # the family of the same model without its tower
    head: str = "lm_head"
    other_heads: tuple[str, ...] = ()  # other names of the head that are read
    classifiers: Mapping[Scored, str] = {}  # its classes with scores in place of the head: the name of that module
    has_score_bias_key: bool = False  # whether the config can take the bias from its scores for each token
    other_modules: tuple[Names, ...] = ()  # other forms that are read, each where the checkpoint has its names
    other_layer: tuple[Names, ...] = ()
    # Where prediction layers are stored, if not after the last layer: the prefix for a depth and a role's module.
    prediction_prefix: Callable[[int, str], str] | None = None
    copies: Mapping[str, str] = {}  # modules that each prediction layer stores again
    # The roles that the model never computes with, and that transformers lacks. Another role fills each, or zeros.
    unstored: Callable[[Any], Mapping[Role, Role | None]] = lambda arch: {}
    stale: tuple[str, ...] = ("*rotary_emb.inv_freq",)  # buffers that older releases saved
    # Its tensors go by more names than it has forms. So `hf` to `hf` compares them with the config only under --set.
    is_copied_unchecked: bool = False
    complete_config: Completion = lambda config, names: config
    caveat: Callable[[Any], str] = lambda arch: ""  # what its users must know of an output
    ancestors: tuple[str, ...] = ()
    shipped_only: tuple[str, ...] = ()  # the keys of `only` that it has from a family that ships

    def variant(self, **changes: Unpack[Changes]) -> "Family":
        """Another family. Mappings, `blocks` and `inert` are added to, and the rest is replaced.

        `since` and `bridge` are not inherited, and `classifiers` are replaced whole. A key that a new setting maps is
        no longer pinned.
        What it says of a role replaces all that the parent says of it. Only a plain new name keeps the other forms.
        """
        merged: dict[str, Any] = {
            name: {**getattr(self, name), **value} if isinstance(value, Mapping) else value
            for name, value in changes.items()
        }
        for place, names in ("modules", changes.get("modules", {})), ("layer", changes.get("layer", {})):
            merged[place] = {**_without(getattr(self, place), names), **names}
            repacked = {key: rule for key, rule in names.items() if isinstance(key, tuple) or isinstance(rule, Rule)}
            forms = [_without(form, repacked) for form in getattr(self, f"other_{place}")]
            merged.setdefault(f"other_{place}", tuple(form for form in forms if form))
        merged |= {"since": changes.get("since"), "blocks": (*self.blocks, *changes.get("blocks", ()))}
        mapped = Dialect(changes.get("settings", {})).mapped_keys
        merged["only"] = {key: value for key, value in self.only.items() if key not in mapped} | {
            **changes.get("only", {})
        }
        merged["classifiers"] = changes.get("classifiers", self.classifiers)
        merged["shipped_only"] = tuple(self.only) if self.since else self.shipped_only
        merged["bridge"] = changes.get("bridge")
        merged["inert"] = (*self.inert, *changes.get("inert", ()))
        return replace(self, **merged, ancestors=(*self.ancestors, self.model_type))

    def without(self, kind: type[Block]) -> "Family":
        """The family without the settings of that block, as the parent of a variant that lacks it."""
        return replace(self, settings={k: v for k, v in self.settings.items() if k not in kind.__struct_fields__})

    def is_proved_in(self, format: str) -> bool:
        return self.bridge is not None if format == "megatron-bridge" else format in self.formats

    @functools.cached_property
    def dialect(self) -> Dialect:
        inert = config_keys.INERT.union(self.inert, self.noted, config_keys.NOTED)
        tied = self.settings.get("tied", False)
        settings = {**self.settings, **classifiers.spelt(self.classifier_classes, self.has_score_bias_key, tied)}
        return Dialect(settings, {**config_keys.ONLY, **self.only}, self.blocks, inert, is_settable=True)

    @property
    def noted_keys(self) -> dict[str, object]:
        """`noted`, with the keys of that kind that any config may have, unless this family maps them."""
        mapped = {setting.name for setting in self.settings.values() if isinstance(setting, Key | Derived)}
        return {key: usual for key, usual in {**config_keys.NOTED, **self.noted}.items() if key not in mapped}

    @property
    def classifier_classes(self) -> dict[Scored, str]:
        stem = self.architecture.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
        return {scored: stem + classifiers.ENDINGS[scored] for scored in self.classifiers}

    def class_for(self, arch: Architecture) -> str:
        """The class that has this model's head."""
        return self.classifier_classes.get(classifiers.scored_in(arch), self.architecture)

    def class_named(self, name: object) -> str | None:
        """The family's class of that name, ignoring case: remote code has MPTModel where transformers has MptModel."""
        classes = self.architecture, self.headless, *self.classifier_classes.values()
        return next((own for own in classes if own and own.lower() == str(name).lower()), None)

    def config(self, architecture: Architecture) -> dict[str, Any]:
        """The config for an architecture. It states a user's `only` keys, as their class may have other defaults."""
        own = {} if self.since else {k: v for k, v in self.only.items() if k not in self.shipped_only and "." not in k}
        names = {"model_type": self.model_type, "architectures": [self.architecture]}
        return names | own | self.dialect.write(architecture)

    def stored_tensors(
        self, arch: Architecture, base: str, is_stored: Callable[[StoredTensor], bool] = lambda stored: False
    ) -> list[StoredTensor]:
        """How the model's roles are stored. Another form holds where its last tensor `is_stored`."""
        owner, found = f"The family {self.model_type}", []
        for prefix, parameters in self._sections(arch, base):
            rules, *others = self.forms(base, classifiers.scored_in(arch), prefix)
            rules += _rules("", self.tower(arch)) if self.tower else []
            for form in others:
                of_last_rule = {role: p for role, p in parameters.items() if role.module in form[-1].modules}
                if of_last_rule and is_stored(bind(form[-1:], arch, owner, of_last_rule)[0]):
                    rules += form
            found += bind(rules, arch, owner, parameters)
        return found

    def _sections(self, arch: Architecture, base: str) -> list[tuple[str, dict[Role, Parameter]]]:
        """The parameters, by the prefix of their layers' names."""
        usual = f"{base}{self.layers}.{{layer}}."
        if not (self.prediction_prefix and arch.prediction_layers):
            return [(usual, arch.parameters)]
        sections: dict[str, dict[Role, Parameter]] = {}
        for role, parameter in arch.parameters.items():
            depth = (role.layer or 0) - arch.layers
            sections.setdefault(self.prediction_prefix(depth, role.module) if depth >= 0 else usual, {})[role] = (
                parameter
            )
        return list(sections.items())

    def forms(self, base: str, scored: Scored = "", layer_prefix: str = "") -> list[list[Rule]]:
        """The rules that are written, then those of each other form."""
        layers = layer_prefix or f"{base}{self.layers}.{{layer}}."
        score = self.classifiers.get(scored)
        head = Rule(score, ("score",)) if score else Rule(self.head, ("head",))
        usual = [head, *_rules(base, self.modules), *_rules(layers, self.layer)]
        others = [_rules(base, names) for names in self.other_modules]
        return [usual, *others, *(_rules(layers, names) for names in self.other_layer)]

    def prefix_of_prediction(self, arch: Architecture, base: str, depth: int) -> str:
        """What the names of that prediction layer begin with, or of its first part."""
        if self.prediction_prefix:
            return self.prediction_prefix(depth, "prediction.join")
        return f"{base}{self.layers}.{arch.layers + depth}."

    def prediction_copies(self, arch: Architecture, base: str) -> dict[str, Role]:
        return {
            f"{base}{self.layers}.{layer}.{name}.weight": EMBEDDING if arch.tied else Role(module)
            for layer in range(arch.layers, arch.layers + arch.prediction_layers)
            for module, name in self.copies.items()
            if arch.tied or Role(module) in arch.parameters
        }

    def repeated(self, arch: Architecture, base: str) -> dict[str, Role]:
        """Names under which a checkpoint may store a tensor a second time."""
        return self.prediction_copies(arch, base) | ({f"{self.head}.weight": EMBEDDING} if arch.tied else {})


def modules_in(*tables: Names) -> set[str]:
    return {module for names in tables for key in names for module in _modules(key)}


def _modules(key: str | tuple[str, ...]) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def _without(names: Names, replaced: Names) -> Names:
    modules = modules_in(replaced)
    return {key: rule for key, rule in names.items() if modules.isdisjoint(_modules(key))}


def _rules(prefix: str, names: Names) -> list[Rule]:
    rules = {modules: Rule(rule) if isinstance(rule, str) else rule for modules, rule in names.items()}
    return [replace(rule, name=prefix + rule.name, modules=_modules(modules)) for modules, rule in rules.items()]
