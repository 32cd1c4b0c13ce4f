"""Request fields from other engines' APIs, each of which is an alias, unsupported or ignored.

docs/fields.md lists FIELD_RULES. A field that no rule or route knows is logged and dropped.
"""

import hashlib
from collections.abc import Callable, Iterator
from enum import Flag, auto
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, inspect
from starlette.requests import Request

from chitu.frontend.errors import RequestError, checked
from chitu.frontend.request import ContentPart, Count, Effort, Limit, SamplingParams
from chitu.server.body import Json, openapi_body
from chitu.server.serving import WarnOnce

_MAX_NAME = 64  # characters of a field's name that an error repeats


class Route(Flag):
    CHAT = auto()
    COMPLETIONS = auto()
    RESPONSES = auto()
    MESSAGES = auto()
    GENERATE = auto()
    SAMPLING_PARAMS = auto()  # inside /generate
    TOKENIZE = auto()  # and count_tokens
    DETOKENIZE = auto()

    RAW = COMPLETIONS | GENERATE | SAMPLING_PARAMS  # these use no template
    GENERATING = RAW | CHAT | RESPONSES | MESSAGES
    PROMPTING = GENERATING | TOKENIZE


class _FieldRule(Struct, frozen=True):
    names: str  # separated by spaces; `a.b` is the field `b` of the object `a`


class Alias(_FieldRule, frozen=True):
    """Another name for the field `to`. A route without that field refuses it."""

    to: str  # separated by spaces, if there are several
    kind: Any = Any
    convert: Callable[[Any], object] = lambda value: value  # None defers to any other name
    neutral: tuple[object, ...] = ()
    merge: Callable[[Any, Any], object] | None = None  # without it, the two values must agree
    routes: Route = Route.PROMPTING


class Unsupported(_FieldRule, frozen=True):
    """Would change the output, so only a `neutral` value passes, unless the route has the field."""

    neutral: tuple[object, ...] = (False, "", [], {})  # 0 equals False
    unless: Callable[[Any, Json], bool] | None = None  # given the value and the request
    reason: str = "This server does not support it."
    routes: Route = Route.GENERATING

    def allows(self, value: object, fields: Json) -> bool:
        return value in self.neutral or bool(self.unless and self.unless(value, fields))


class Ignored(_FieldRule, frozen=True):
    """Has no effect on the output, and is dropped without a warning."""

    routes: Route = Route.PROMPTING


class _JsonSchema(Struct):
    schema: dict[str, Any]
    strict: bool | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    json_schema: _JsonSchema | None = None
    strict: bool | None = None

    def structure(self) -> Json | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.schema not in (None, schema):
            raise ValueError("Its schema contradicts its json_schema.")
        if self.type == "text":
            return None
        if self.type == "json_object" and not schema:
            return {"json_object": True}
        if schema is None:
            raise ValueError("It has no schema.")
        strict = self.strict or (self.json_schema and self.json_schema.strict)
        return {"json": schema, "strict": True} if strict else {"json": schema}


def joint_salt(*salts: str | None) -> str | None:
    """Requests share cached pages only if all of their salts agree."""
    given = [salt for salt in salts if salt]
    if len(given) > 1:
        return hashlib.sha256(msgspec.json.encode(given)).hexdigest()
    return given[0] if given else None


def _constraint(names: str, key: str, kind: object) -> Alias:
    return Alias(names, "structured_outputs", kind, lambda value: {key: value}, ("", []))


def _biases(raw: object) -> object:
    if not isinstance(raw, list):
        return raw
    biases: dict[str, float] = {}
    for token, bias in checked(raw, list[tuple[int, float | bool]]):
        if bias is True:
            raise ValueError("A bias is a number, or false.")
        biases[str(token)] = biases.get(str(token), 0) + (-100 if bias is False else bias)
    return biases


def _seed(raw: object) -> object:
    return None if raw == -1 else raw


def _limit(raw: int) -> int | None:
    return None if raw < 0 else raw


def _replace(_: object, new: object) -> object:
    return new


def _not_positive(value: object, _: Json) -> bool:
    return isinstance(value, int | float) and value <= 0


def _negative(value: object, _: Json) -> bool:
    return isinstance(value, int | float) and value < 0


def _no_penalties(_: object, fields: Json) -> bool:
    """A repetition penalty that is left out may come from the checkpoint."""
    others = fields.get("presence_penalty") or fields.get("frequency_penalty")
    return fields.get("repetition_penalty") == 1 and not others


def _no_budget(_: object, fields: Json) -> bool:
    return fields.get("thinking_token_budget") in (None, -1)


def _no_images(_: object, fields: Json) -> bool:
    def objects(value: object) -> list[Json]:
        return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []

    messages = objects(fields.get("messages") or fields.get("input"))
    parts = (part for message in messages for part in objects(message.get("content")))
    return not any(ContentPart(str(part.get("type"))).is_image for part in parts)


def _usual_order(samplers: object, _: Json) -> bool:
    """llama.cpp's default. The samplers that we lack are off, so their places don't matter."""
    usual = ["penalties", "top_k", "top_p", "min_p", "temperature"]
    if not isinstance(samplers, list) or len(samplers) > 32:
        return False
    return [name for name in samplers if name in usual] == usual


_Switch = Literal["enabled", "adaptive", "disabled"]
Salt = Annotated[str, Meta(max_length=1024)]
_THINKING = "chat_template_kwargs.enable_thinking chat_template_kwargs.thinking"
_STATELESS = "Send the whole history, or continue a stored response through /v1/responses."

# Aliases apply in this order. Of the other rules, the first that fits the route decides.
FIELD_RULES: tuple[Alias | Unsupported | Ignored, ...] = (
    Alias("max_completion_tokens", "max_tokens", Count, merge=_replace),
    Alias("max_new_tokens max_output_tokens", "max_tokens", Count),
    Alias("n_predict", "max_tokens", Limit, _limit),
    Alias("min_new_tokens", "min_tokens", Count),
    Alias("n_cmpl", "n", int),
    Alias("repeat_penalty", "repetition_penalty", float),
    Alias("seed", "seed", convert=_seed, merge=_replace),
    Alias("sampling_seed", "seed", int, _seed),
    Alias("logit_bias", "logit_bias", convert=_biases, merge=_replace),
    Alias("stop_sequences", "stop", list[str], neutral=([],)),
    Alias("stop_with_eos", "ignore_eos", bool, lambda stop: not stop),
    Alias("no_stop_trim", "include_stop_str_in_output", bool, neutral=(False,)),
    Alias("n_probs", "top_logprobs", int, neutral=(0,)),
    Alias("n_probs top_logprobs", "logprobs", int, neutral=(0,), routes=Route.COMPLETIONS),
    Alias("extra_key", "cache_salt", Salt, merge=joint_salt, routes=~Route.GENERATE),
    Alias("add_special", "add_special_tokens", bool),
    Alias(
        "response_format text.format output_config.format output_format",
        "structured_outputs",
        _Format,
        _Format.structure,
    ),
    _constraint("json_schema guided_json", "json", dict[str, Any] | str),
    _constraint("regex guided_regex", "regex", str),
    _constraint("guided_choice", "choice", list[str]),
    _constraint("grammar ebnf guided_grammar", "grammar", str),
    Alias("enable_thinking reasoning.enabled reasoning.enable", _THINKING, bool),
    Alias("thinking.type", _THINKING, _Switch, lambda kind: kind != "disabled"),
    Alias("reasoning.effort thinking.effort output_config.effort", "reasoning_effort", Effort),
    Alias("reasoning_effort", "reasoning.effort", Effort),
    Alias(
        """thinking.budget_tokens thinking_budget_tokens reasoning_budget_tokens max_thinking_tokens
        reasoning.max_tokens""",
        "thinking_token_budget",
        Limit,
        _limit,
        (-1,),
    ),
    # Without a template, these have nothing to act on.
    Ignored(
        """chat_template_kwargs enable_thinking reasoning_effort add_generation_prompt
        continue_final_message parallel_tool_calls""",
        Route.RAW,
    ),
    # Sampling
    Unsupported("best_of beam_width", (0, 1)),
    Unsupported(
        "use_beam_search mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range"
    ),
    Unsupported("typical_p tfs_z", (1,)),
    Unsupported("min_keep", (0, 1)),
    Unsupported("top_n_sigma t_max_predict_ms", (), _not_positive),
    Unsupported("adaptive_target", (), _negative),
    Unsupported("repeat_last_n", (-1,), _no_penalties),
    Unsupported("samplers", (), _usual_order),
    Unsupported("watermark watermarking logits_processors custom_logit_processor custom_params"),
    Unsupported("vllm_xargs lora lora_path lora_id"),
    # Constraints and endings
    Unsupported("stop_regex repetition_detection n_indent"),
    Unsupported(
        "structural_tag grammar_lazy grammar_triggers preserved_tokens ebnf_full_assistant"
    ),
    Unsupported("guided_whitespace_pattern structured_outputs.whitespace_pattern", ("",)),
    Unsupported(
        """structured_outputs.structural_tag structured_outputs.disable_any_whitespace
        structured_outputs.disable_additional_properties"""
    ),
    # Reasoning
    Unsupported(
        """reasoning_budget_message reasoning_budget_start_tag reasoning_budget_end_tag
        reasoning_budget_end_tags""",
        unless=_no_budget,
        reason="A budget closes the reasoning with the model's own tag, and nothing else.",
    ),
    Unsupported("include_reasoning separate_reasoning stream_reasoning", (True,)),
    Unsupported("reasoning.exclude reasoning.experimental require_reasoning reasoning_control"),
    Unsupported("reasoning_format", ("auto", "deepseek")),
    Unsupported("reasoning.mode", ("standard",)),
    Unsupported("thinking reasoning", (), reason="It must be an object.", routes=Route.PROMPTING),
    # The prompt
    Unsupported("suffix", reason="Only /v1/completions takes it."),
    Unsupported("truncate_prompt_tokens", reason="This route cuts nothing.", routes=Route.TOKENIZE),
    Unsupported(
        "documents", reason="Only a chat in OpenAI's form takes them.", routes=Route.PROMPTING
    ),
    Unsupported("truncation", ("disabled",)),
    Unsupported("add_special_tokens", (True,), routes=Route.RAW),
    Unsupported("add_special_tokens"),
    Unsupported(
        "add_generation_prompt parallel_tool_calls parse_special", (True,), routes=Route.PROMPTING
    ),
    Unsupported("tool_choice function_call", ("none", "auto"), routes=Route.PROMPTING),
    Unsupported(
        """tools functions system instructions chat_template generation_prompt
        continue_final_message task input_ids mcp_servers container""",
        routes=Route.PROMPTING,
    ),
    Unsupported("prompt_embeds input_embeds positional_embed_overrides bidir_prefix_len"),
    Unsupported(
        "image_data audio_data video_data multi_item_delimiter_indices token_indices_to_pool"
    ),
    Unsupported("web_search_options moderation compaction", ()),
    Unsupported("resumption", ({"type": "disabled"},)),
    Unsupported(
        "prompt", reason="This server stores no prompts. Send it as input.", routes=Route.RESPONSES
    ),
    Unsupported(
        "previous_response_id previous_input_messages conversation thread session_params",
        reason=_STATELESS,
    ),
    Unsupported("background", reason="Wait for the reply, stream it, or use /v1/batches."),
    Unsupported("kv_transfer_params ec_transfer_params bootstrap_host bootstrap_room"),
    # What the reply holds
    Unsupported("prompt_logprobs", (), reason="Only chat and completions take it."),
    Unsupported(
        "echo logprobs top_logprobs logprob_token_ids token_ids_logprob post_sampling_probs"
    ),
    Unsupported("return_logprob"),
    Unsupported("spaces_between_special_tokens", (True,)),
    Unsupported("modalities", ([], ["text"])),
    Unsupported(
        """audio response_fields enable_response_messages stream_options.include_internal_content
        return_token_ids return_tokens return_tokens_as_token_ids return_prompt_token_ids
        return_prompt_text return_hidden_states return_routed_experts return_indexer_topk
        return_entropy return_bytes return_meta_info return_sampling_mask token_ids_logprob_rows
        return_input_ids_in_sglext return_output_ids_in_sglext return_flat_raw_top_logprobs
        return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask decision_layout"""
    ),
    Unsupported("with_pieces", routes=Route.TOKENIZE),
    Unsupported("skip_special_tokens", routes=Route.DETOKENIZE),
    Unsupported(
        "sampling_params", reason="Only /generate takes it. Give its fields at the top level."
    ),
    Unsupported(
        " ".join(SamplingParams.__struct_fields__),
        (),
        reason="It belongs in sampling_params.",
        routes=Route.GENERATE,
    ),
    Ignored("api_key", ~Route.SAMPLING_PARAMS),
    # Labels and accounts
    Ignored(
        """model user metadata client_metadata safety_identifier store service_tier speed priority
        request_id rid session_id conversation_id custom_labels betas inference_geo user_profile_id
        workspace_id billing_policy access_programs storage_routing fallbacks fallback_credit_token
        server_timeout_minutes log_metrics no_logs"""
    ),
    # Caching, routing and speed
    Ignored(
        """prompt_cache_key prompt_cache_retention prompt_cache_options cache_control cache_prompt
        n_cache_reuse id_slot kv_hints routing_key routed_dp_rank prediction backend_sampling
        guided_decoding_backend structured_outputs.disable_fallback"""
    ),
    # Framing and statistics
    Ignored(
        """stream stream_interval stream_options.include_usage stream_options.include_obfuscation
        stream_options.continuous_usage_stats sse_ping_interval return_progress timings_per_token
        verbose diagnostics return_cached_tokens_details return_spec_tokens_details"""
    ),
    # Hints, which agents send with every request
    Ignored(
        """verbosity text.verbosity reasoning.summary reasoning.generate_summary reasoning.context
        thinking.display output_config.task_budget context_management"""
    ),
    Unsupported(
        "mm_processor_kwargs media_io_kwargs images_config min_dynamic_patch max_dynamic_patch",
        unless=_no_images,
        reason="The checkpoint's processor and infer.max_image_tokens decide an image's size.",
        routes=Route.PROMPTING,
    ),
    # Settings of something that is refused
    Ignored(
        """length_penalty early_stopping mirostat_tau mirostat_eta dry_base dry_allowed_length
        dry_penalty_last_n dry_sequence_breakers xtc_threshold dynatemp_exponent adaptive_decay
        n_keep n_discard max_tool_calls background_options
        bootstrap_port routed_experts_prompt_start routed_experts_start_len sampling_logprobs_mode
        return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64 video_config
        use_audio_in_video"""
    ),
)


class FieldMap:
    """FIELD_RULES as they apply to one route, whose own fields are those of `structs`."""

    def __init__(self, route: Route, *structs: type[Struct]) -> None:
        self._own = {name for struct in structs for name in _own_names(struct)}
        self._aliases: dict[str, Alias] = {}
        self._unsupported: dict[str, Unsupported] = {}
        rules = [(name, rule) for rule in FIELD_RULES for name in rule.names.split()]
        applicable = [(name, rule) for name, rule in rules if route in rule.routes]
        for name, rule in applicable:
            if isinstance(rule, Alias) and self._has(rule.to.split()[0]):
                self._aliases.setdefault(name, rule)
        covered = self._own | self._aliases.keys()
        for name, rule in sorted(applicable, key=lambda pair: isinstance(pair[1], Alias)):
            if name not in covered and isinstance(rule, Unsupported):
                self._unsupported[name] = rule
            elif name not in covered and isinstance(rule, Alias) and route in Route.GENERATING:
                reason = "This route does not take it."
                self._unsupported[name] = Unsupported(name, rule.neutral, reason=reason)
            covered.add(name)

        # For the body, under "", and for each object in it: the names known there.
        self._known: dict[str, dict[str, None]] = {"": {}}
        for path in self._own | {name for name, _ in rules}:
            parent, _, name = path.rpartition(".")
            if parent == "structured_outputs" and parent not in self._own:
                continue  # one rule covers the whole object
            self._known.setdefault(parent, {})[name] = None
            self._known[""][parent or name] = None

        aliases = [(name, rule.kind, None) for name, rule in self._aliases.items()]
        flat = [alias for alias in aliases if "." not in alias[0]]
        self.openapi = openapi_body(msgspec.defstruct("Aliases", flat), *structs)

    def normalize(self, request: Request, raw: Json) -> Json:
        """The route's own fields, with aliases resolved. All others are dropped or refused."""
        given = dict(self._flatten(raw, "", request.app.state.unknown_fields))
        fields: Json = {}
        for path in filter(self._own.__contains__, given):
            _put(fields, path, given[path])
        if fields.get("structured_outputs") in ({}, {"json_object": False}):
            del fields["structured_outputs"]
        self._resolve_aliases(given, fields)
        for path, value in given.items():
            if (rule := self._unsupported.get(path)) and not rule.allows(value, fields):
                raise RequestError(rule.reason, path)
        return fields

    def _has(self, path: str) -> bool:
        """`chat_template_kwargs` takes any name."""
        parent = path.partition(".")[0]
        return (parent if parent == "chat_template_kwargs" else path) in self._own

    def _flatten(self, raw: Json, parent: str, unknown: WarnOnce) -> Iterator[tuple[str, Any]]:
        """The known fields, by path. A million unknown ones cost no more than a few."""
        known, prefix = self._known[parent], parent and f"{parent}."
        names = sorted(raw.keys() & known.keys())  # this walks the smaller of the two
        if len(names) < len(raw):
            others = (name for name in raw if name not in known)
            if parent != "structured_outputs":
                unknown.log(prefix + name for name in others)
            elif other := next(filter(raw.get, others), None):  # some kind of constraint
                raise RequestError("This server does not support it.", prefix + other[:_MAX_NAME])
        for name in names:
            value = raw[name]
            if not parent and name in self._known and isinstance(value, dict):
                if name in self._own:
                    yield name, {}
                yield from self._flatten(value, name, unknown)
            elif value is not None:
                yield prefix + name, value

    def _resolve_aliases(self, given: Json, fields: Json) -> None:
        sources: dict[str, str] = {}  # the alias that set each field
        for path in filter(given.__contains__, self._aliases):
            rule = self._aliases[path]
            if given[path] in rule.neutral:
                continue
            try:
                new = rule.convert(checked(given[path], rule.kind))
            except ValueError as error:
                raise RequestError(str(error), path) from None
            for target in rule.to.split():
                old = _get(fields, target)
                if rule.merge:
                    _put(fields, target, rule.merge(old, new))
                elif old in (None, []) or _narrows(new, old):
                    _put(fields, target, new)
                    sources[target] = path
                elif new not in (None, old) and not _narrows(old, new):
                    raise RequestError(f"It contradicts {sources.get(target, target)}.", path)


def _narrows(one: object, other: object) -> bool:
    """Whether two values of a field agree, with the first saying at least as much."""
    is_schema = isinstance(one, dict) and "json" in one
    return one == [other] or (is_schema and other == {"json_object": True})


def _own_names(struct: type[Struct]) -> Iterator[str]:
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    for field in info.fields:
        # The routes that have these take them from fields of their own.
        if struct is SamplingParams and field.name in ("logprobs", "prompt_logprobs", "suffix"):
            continue
        yield field.name
        kinds = field.type.types if isinstance(field.type, inspect.UnionType) else [field.type]
        for kind in kinds:
            if isinstance(kind, inspect.StructType):
                yield from (f"{field.name}.{inner.name}" for inner in kind.fields)


def _get(fields: Json, path: str) -> object:
    parent, _, name = path.rpartition(".")
    holder = fields.get(parent) if parent else fields
    return holder.get(name) if isinstance(holder, dict) else None


def _put(fields: Json, path: str, value: object) -> None:
    parent, _, name = path.rpartition(".")
    holder = fields.setdefault(parent, {}) if parent else fields
    if not isinstance(holder, dict):
        raise RequestError("It must be an object.", parent)
    holder[name] = value
