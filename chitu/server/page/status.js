// Watches the server: its state, its load and its models.

import { $, setText } from "./dom.js";
import { notify, withdraw } from "./notices.js";

const POLL_EVERY = 2000; // ms
const TIMEOUT = 5000;
const IDLE_ENGINE_TIMEOUT = 3; // s
const STALLED_AFTER = 20000;

const sum = (values) => values.reduce((total, value) => total + value, 0);

export class Status {
  models = [];
  #api;
  #hooks;
  #timer;
  #round = 0; // a newer poll makes an older one's result stale
  #progress = {}; // { mark, at, isStalled }: the engine's counts, and since when work has waited on them

  /** `isWaiting()` says if this tab awaits an answer. `onKey(isAccepted)` follows each poll. */
  constructor(api, hooks) {
    this.#api = api;
    this.#hooks = hooks;
    document.addEventListener("visibilitychange", () => document.hidden || this.poll());
  }

  async poll() {
    clearTimeout(this.#timer);
    const round = (this.#round += 1);
    const signal = AbortSignal.timeout(TIMEOUT);
    try {
      const metric = await this.#api.metrics(signal);
      const models = await this.#api.models(signal);
      if (round !== this.#round) return;
      this.models = models;
      this.#hooks.onKey(true);
      this.#hooks.onModels();
      this.#showLoad(metric);
    } catch (error) {
      if (round !== this.#round) return;
      $("#load").hidden = true;
      if (!signal.aborted) this.#progress = {}; // it may come back as another process
      if (error.status === 401) { // asking again would only fill the server's log
        this.#show("needs a key");
        this.#hooks.onKey(false);
        return;
      }
      if (signal.aborted) this.#show("not responding", "The server is not responding.");
      else this.#show(error.status ? "unavailable" : "offline", error.message);
    }
    this.#timer = setTimeout(() => document.hidden || this.poll(), POLL_EVERY);
  }

  #showLoad(metric) {
    const [running, waiting] = [sum(metric("running_requests")), sum(metric("waiting_requests"))];
    const cache = Math.max(...metric("kv_cache_usage_ratio"));
    $("#load").hidden = false;
    setText($("#running"), `${running}`);
    setText($("#waiting"), `${waiting}`);
    setText($("#cache"), `${(100 * cache).toFixed(1)}%`);

    // The front still answers while its engine hangs, so look for work that does not move.
    const isBusy = running + waiting > 0 || this.#hooks.isWaiting();
    const mark = `${running + waiting > 0} ${cache} ${metric("generated_tokens_total")} ${metric("prompt_tokens_total")}`;
    if (mark !== this.#progress.mark) this.#progress = { mark };
    const progress = this.#progress;
    progress.at = isBusy ? (progress.at ?? performance.now()) : undefined;
    // Giving up on an answer does not cure the engine: only its counts can end a stall.
    progress.isStalled ||= isBusy && performance.now() - progress.at > STALLED_AFTER;
    if (progress.isStalled) {
      const seconds = STALLED_AFTER / 1000;
      this.#show("stalled", `The server has made no token for over ${seconds} s. It is reading a long prompt, or it hangs.`);
    } else if (!isBusy && Math.max(...metric("engine_silence_seconds")) > IDLE_ENGINE_TIMEOUT) {
      this.#show("not responding", "The server's engine is not responding.");
    } else if (!this.models.length) {
      this.#show("no chat model", "This server's models only embed or rerank, so none can chat.");
    } else {
      this.#show(isBusy ? "busy" : "ready");
    }
  }

  #show(state, explanation) {
    setText($("#state"), ($("#state").dataset.state = state));
    if (explanation) notify("server", explanation, { isError: true });
    else withdraw("server");
  }
}
