"""Fields that are not a route's own: each is honoured, refused, passed over or logged.

docs/fields.md lists the rows of TABLE.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from enum import Flag, auto
from itertools import islice
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, inspect
from starlette.requests import Request

from chitu.frontend.errors import RequestError, checked
from chitu.frontend.messages import Effort
from chitu.frontend.params import Count, Limit, SamplingParams
from chitu.server.generating import Json
from chitu.server.openapi import documented

logger = logging.getLogger(__name__)

MAX_LOGGED = 256  # names
MAX_NAME = 64  # characters of each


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


class Row(Struct, frozen=True):
    names: str  # with spaces between them; `a.b` is the field `b` of the object `a`


class Renamed(Row, frozen=True):
    """Another spelling. A route that has no `to` refuses it."""

    to: str  # with spaces, if there are several
    kind: Any = Any
    convert: Callable[[Any], object] = lambda value: value  # None yields to any other spelling
    neutral: tuple[object, ...] = ()
    merge: Callable[[Any, Any], object] | None = None  # without it, two spellings must agree
    routes: Route = Route.PROMPTING


class Refused(Row, frozen=True):
    """It changes the answer, unless its value asks for nothing. A route may have it as its own."""

    neutral: tuple[object, ...] = (False, "", [], {})  # 0 equals False
    unless: Callable[[Any, Json], bool] | None = None  # given the value and the request
    why: str = "This server does not support it."
    routes: Route = Route.GENERATING


class Passed(Row, frozen=True):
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


def _constraint(names: str, key: str, kind: object) -> Renamed:
    return Renamed(names, "structured_outputs", kind, lambda value: {key: value}, ("", []))


def _biases(stated: object) -> object:
    if not isinstance(stated, list):
        return stated
    biases: dict[str, float] = {}
    for token, bias in checked(stated, list[tuple[int, float | bool]]):
        if bias is True:
            raise ValueError("A bias is a number, or false.")
        biases[str(token)] = biases.get(str(token), 0) + (-100 if bias is False else bias)
    return biases


def _seed(stated: object) -> object:
    return None if stated == -1 else stated


def _limit(stated: int) -> int | None:
    return None if stated < 0 else stated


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

# Renamings are made in this order. Of the other rows, the first that fits the route decides.
TABLE: tuple[Renamed | Refused | Passed, ...] = (
    Renamed("max_completion_tokens", "max_tokens", Count, merge=_replace),
    Renamed("max_new_tokens max_output_tokens", "max_tokens", Count),
    Renamed("n_predict", "max_tokens", Limit, _limit),
    Renamed("min_new_tokens", "min_tokens", Count),
    Renamed("n_cmpl", "n", int),
    Renamed("repeat_penalty", "repetition_penalty", float),
    Renamed("seed", "seed", convert=_seed, merge=_replace),
    Renamed("sampling_seed", "seed", int, _seed),
    Renamed("logit_bias", "logit_bias", convert=_biases, merge=_replace),
    Renamed("stop_sequences", "stop", list[str], neutral=([],)),
    Renamed("stop_with_eos", "ignore_eos", bool, lambda stop: not stop),
    Renamed("no_stop_trim", "include_stop_str_in_output", bool, neutral=(False,)),
    Renamed("n_probs", "top_logprobs", int, neutral=(0,)),
    Renamed("n_probs top_logprobs", "logprobs", int, neutral=(0,), routes=Route.COMPLETIONS),
    Renamed("extra_key", "cache_salt", Salt, merge=joint_salt, routes=~Route.GENERATE),
    Renamed("add_special", "add_special_tokens", bool),
    Renamed(
        "response_format text.format output_config.format output_format",
        "structured_outputs",
        _Format,
        _Format.structure,
    ),
    _constraint("json_schema guided_json", "json", dict[str, Any] | str),
    _constraint("regex guided_regex", "regex", str),
    _constraint("guided_choice", "choice", list[str]),
    _constraint("grammar ebnf guided_grammar", "grammar", str),
    Renamed("enable_thinking reasoning.enabled reasoning.enable", _THINKING, bool),
    Renamed("thinking.type", _THINKING, _Switch, lambda kind: kind != "disabled"),
    Renamed("reasoning.effort thinking.effort output_config.effort", "reasoning_effort", Effort),
    Renamed("reasoning_effort", "reasoning.effort", Effort),
    Renamed(
        """thinking.budget_tokens thinking_budget_tokens reasoning_budget_tokens max_thinking_tokens
        reasoning.max_tokens""",
        "thinking_token_budget",
        Limit,
        _limit,
        (-1,),
    ),
    # Without a template, these have nothing to act on.
    Passed(
        """chat_template_kwargs enable_thinking reasoning_effort add_generation_prompt
        continue_final_message parallel_tool_calls""",
        Route.RAW,
    ),
    # Sampling
    Refused("best_of beam_width", (0, 1)),
    Refused("use_beam_search mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range"),
    Refused("typical_p tfs_z", (1,)),
    Refused("min_keep", (0, 1)),
    Refused("top_n_sigma t_max_predict_ms", (), _not_positive),
    Refused("adaptive_target", (), _negative),
    Refused("repeat_last_n", (-1,), _no_penalties),
    Refused("samplers", (), _usual_order),
    Refused("watermark watermarking logits_processors custom_logit_processor custom_params"),
    Refused("vllm_xargs lora lora_path lora_id"),
    # Constraints and endings
    Refused("stop_regex repetition_detection n_indent"),
    Refused("structural_tag grammar_lazy grammar_triggers preserved_tokens ebnf_full_assistant"),
    Refused("guided_whitespace_pattern structured_outputs.whitespace_pattern", ("",)),
    Refused(
        """structured_outputs.structural_tag structured_outputs.disable_any_whitespace
        structured_outputs.disable_additional_properties"""
    ),
    # Reasoning
    Refused(
        """reasoning_budget_message reasoning_budget_start_tag reasoning_budget_end_tag
        reasoning_budget_end_tags""",
        unless=_no_budget,
        why="A budget closes the reasoning with the model's own tag, and nothing else.",
    ),
    Refused("include_reasoning separate_reasoning stream_reasoning", (True,)),
    Refused("reasoning.exclude reasoning.experimental require_reasoning reasoning_control"),
    Refused("reasoning_format", ("auto", "deepseek")),
    Refused("reasoning.mode", ("standard",)),
    Refused("thinking reasoning", (), why="It must be an object.", routes=Route.PROMPTING),
    # The prompt
    Refused("suffix", why="Only /v1/completions takes it."),
    Refused("truncate_prompt_tokens", why="This route cuts nothing.", routes=Route.TOKENIZE),
    Refused("documents", why="Only a chat in OpenAI's form takes them.", routes=Route.PROMPTING),
    Refused("truncation", ("disabled",)),
    Refused("add_special_tokens", (True,), routes=Route.RAW),
    Refused("add_special_tokens"),
    Refused(
        "add_generation_prompt parallel_tool_calls parse_special", (True,), routes=Route.PROMPTING
    ),
    Refused("tool_choice function_call", ("none", "auto"), routes=Route.PROMPTING),
    Refused(
        """tools functions system instructions chat_template generation_prompt
        continue_final_message task input_ids mcp_servers container""",
        routes=Route.PROMPTING,
    ),
    Refused("prompt_embeds input_embeds positional_embed_overrides bidir_prefix_len"),
    Refused("image_data audio_data video_data multi_item_delimiter_indices token_indices_to_pool"),
    Refused("web_search_options moderation compaction", ()),
    Refused("resumption", ({"type": "disabled"},)),
    Refused(
        "prompt", why="This server stores no prompts. Send it as input.", routes=Route.RESPONSES
    ),
    Refused(
        """previous_response_id previous_input_messages conversation background thread
        session_params""",
        why=_STATELESS,
    ),
    Refused("kv_transfer_params ec_transfer_params bootstrap_host bootstrap_room"),
    # What the reply holds
    Refused("prompt_logprobs", (), why="Only chat and completions take it."),
    Refused("echo logprobs top_logprobs logprob_token_ids token_ids_logprob post_sampling_probs"),
    Refused("return_logprob"),
    Refused("spaces_between_special_tokens", (True,)),
    Refused("modalities", ([], ["text"])),
    Refused(
        """audio response_fields enable_response_messages stream_options.include_internal_content
        return_token_ids return_tokens return_tokens_as_token_ids return_prompt_token_ids
        return_prompt_text return_hidden_states return_routed_experts return_indexer_topk
        return_entropy return_bytes return_meta_info return_sampling_mask token_ids_logprob_rows
        return_input_ids_in_sglext return_output_ids_in_sglext return_flat_raw_top_logprobs
        return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask decision_layout"""
    ),
    Refused("with_pieces", routes=Route.TOKENIZE),
    Refused("skip_special_tokens", routes=Route.DETOKENIZE),
    Refused("sampling_params", why="Only /generate takes it. Give its fields at the top level."),
    Refused(
        " ".join(SamplingParams.__struct_fields__),
        (),
        why="It belongs in sampling_params.",
        routes=Route.GENERATE,
    ),
    Passed("api_key", ~Route.SAMPLING_PARAMS),
    # Labels and accounts
    Passed(
        """model user metadata client_metadata safety_identifier store service_tier speed priority
        request_id rid session_id conversation_id custom_labels betas inference_geo user_profile_id
        workspace_id billing_policy access_programs storage_routing fallbacks fallback_credit_token
        server_timeout_minutes log_metrics no_logs"""
    ),
    # Caching, routing and speed
    Passed(
        """prompt_cache_key prompt_cache_retention prompt_cache_options cache_control cache_prompt
        n_cache_reuse id_slot kv_hints routing_key routed_dp_rank prediction backend_sampling
        guided_decoding_backend structured_outputs.disable_fallback"""
    ),
    # Framing and statistics
    Passed(
        """stream stream_interval stream_options.include_usage stream_options.include_obfuscation
        stream_options.continuous_usage_stats sse_ping_interval return_progress timings_per_token
        verbose diagnostics return_cached_tokens_details return_spec_tokens_details"""
    ),
    # Hints, which agents send with every request
    Passed(
        """verbosity text.verbosity reasoning.summary reasoning.generate_summary reasoning.context
        thinking.display output_config.task_budget context_management"""
    ),
    # Settings of something that is refused
    Passed(
        """length_penalty early_stopping mirostat_tau mirostat_eta dry_base dry_allowed_length
        dry_penalty_last_n dry_sequence_breakers xtc_threshold dynatemp_exponent adaptive_decay
        n_keep n_discard max_tool_calls background_options
        bootstrap_port routed_experts_prompt_start routed_experts_start_len sampling_logprobs_mode
        return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64 mm_processor_kwargs
        media_io_kwargs images_config video_config use_audio_in_video min_dynamic_patch
        max_dynamic_patch"""
    ),
)


class UnknownFields:
    """Logs each name once. A value may be a secret, and is never logged."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def log(self, names: Iterable[str]) -> None:
        for name in islice(names, MAX_LOGGED):
            if len(self._seen) == MAX_LOGGED:
                return
            if (name := name[:MAX_NAME]) not in self._seen:
                self._seen.add(name)
                last = " No more of these are logged." if len(self._seen) == MAX_LOGGED else ""
                logger.warning("The request field %r is unknown, and is passed over.%s", name, last)


class Dialect:
    """TABLE as it applies to one route, whose own fields are those of `structs`."""

    def __init__(self, route: Route, *structs: type[Struct]) -> None:
        self._own = {name for struct in structs for name in _own_names(struct)}
        self._renamed: dict[str, Renamed] = {}
        self._refused: dict[str, Refused] = {}
        rows = [(name, row) for row in TABLE for name in row.names.split()]
        fitting = [(name, row) for name, row in rows if route in row.routes]
        for name, row in fitting:
            if isinstance(row, Renamed) and self._has(row.to.split()[0]):
                self._renamed.setdefault(name, row)
        settled = self._own | self._renamed.keys()
        for name, row in sorted(fitting, key=lambda pair: isinstance(pair[1], Renamed)):
            if name not in settled and isinstance(row, Refused):
                self._refused[name] = row
            elif name not in settled and isinstance(row, Renamed) and route in Route.GENERATING:
                self._refused[name] = Refused(name, row.neutral, why="This route does not take it.")
            settled.add(name)

        # For the body, under "", and for each object in it: the names known there.
        self._known: dict[str, dict[str, None]] = {"": {}}
        for path in self._own | {name for name, _ in rows}:
            parent, _, name = path.rpartition(".")
            if parent == "structured_outputs" and parent not in self._own:
                continue  # there is a row for the whole of it
            self._known.setdefault(parent, {})[name] = None
            self._known[""][parent or name] = None

        spellings = [(name, row.kind, None) for name, row in self._renamed.items()]
        flat = [spelling for spelling in spellings if "." not in spelling[0]]
        self.openapi = documented(msgspec.defstruct("Spellings", flat), *structs)

    def vet(self, request: Request, stated: Json) -> Json:
        """The route's own fields, whichever way they were spelled. All others are left out."""
        given = dict(self._flatten(stated, "", request.app.state.unknown_fields))
        fields: Json = {}
        for path in filter(self._own.__contains__, given):
            _put(fields, path, given[path])
        if fields.get("structured_outputs") in ({}, {"json_object": False}):
            del fields["structured_outputs"]
        self._rename(given, fields)
        for path, value in given.items():
            row = self._refused.get(path)
            if row and value not in row.neutral and not (row.unless and row.unless(value, fields)):
                raise RequestError(row.why, path)
        return fields

    def _has(self, path: str) -> bool:
        """`chat_template_kwargs` takes any name."""
        parent = path.partition(".")[0]
        return (parent if parent == "chat_template_kwargs" else path) in self._own

    def _flatten(
        self, stated: Json, parent: str, unknown: UnknownFields
    ) -> Iterator[tuple[str, Any]]:
        """The known fields, by path. A million unknown ones cost no more than a few."""
        known, prefix = self._known[parent], parent and f"{parent}."
        names = sorted(stated.keys() & known.keys())  # this walks the smaller of the two
        if len(names) < len(stated):
            others = (name for name in stated if name not in known)
            if parent != "structured_outputs":
                unknown.log(prefix + name for name in others)
            elif other := next(filter(stated.get, others), None):  # some kind of constraint
                raise RequestError("This server does not support it.", prefix + other[:MAX_NAME])
        for name in names:
            value = stated[name]
            if not parent and name in self._known and isinstance(value, dict):
                if name in self._own:
                    yield name, {}
                yield from self._flatten(value, name, unknown)
            elif value is not None:
                yield prefix + name, value

    def _rename(self, given: Json, fields: Json) -> None:
        sources: dict[str, str] = {}  # the spelling that set each field
        for path in filter(given.__contains__, self._renamed):
            row = self._renamed[path]
            if given[path] in row.neutral:
                continue
            try:
                new = row.convert(checked(given[path], row.kind))
            except ValueError as error:
                raise RequestError(str(error), path) from None
            for target in row.to.split():
                old = _get(fields, target)
                if row.merge:
                    _put(fields, target, row.merge(old, new))
                elif old in (None, []) or _narrows(new, old):
                    _put(fields, target, new)
                    sources[target] = path
                elif new not in (None, old) and not _narrows(old, new):
                    raise RequestError(f"It contradicts {sources.get(target, target)}.", path)


def _narrows(one: object, other: object) -> bool:
    """Whether two spellings agree, with the first saying at least as much."""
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
