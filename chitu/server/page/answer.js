// Getting the answer to a conversation's last question.

import { dataUrl } from "./images.js";

const SAVE_EVERY = 1000; // ms, so that a reload keeps most of an unfinished answer

/** Sends what is in the box. If that fails before any output, it returns there. */
export async function send(api, conversation, model) {
  const { text: question, images } = conversation;
  if (!(question.trim() || images.length)) return null;
  Object.assign(conversation, { text: "", images: [] });
  const asked = ask(api, conversation, model, { question, images });
  // The stored draft is emptied only once the turn has taken its place.
  conversation.saveTurns().then(() => conversation.saveDraft());
  const { turn, error } = await asked;
  if (error && !hasOutput(turn)) {
    conversation.takeBack(conversation.turns.pop());
    conversation.problem = { error, isRetry: false };
  }
  return finish(conversation, turn);
}

/** Asks the last question again. The old answer stays, in storage too, unless a new one begins. */
export async function retry(api, conversation, model) {
  if (!conversation.turns.length) return null;
  const old = conversation.turns.pop();
  const { turn } = await ask(api, conversation, model, old);
  if (!hasOutput(turn)) conversation.turns.splice(-1, 1, old);
  return finish(conversation, turn);
}

export const hasOutput = (turn) => Boolean(turn.answer || turn.thought);

function finish(conversation, turn) {
  conversation.running = null;
  conversation.saveTurns();
  return turn;
}

async function ask(api, conversation, model, { question, images }) {
  // "unfinished" is what a reload, or another tab, finds.
  const turn = { question, images, model: model?.id, thought: "", answer: "", ending: "unfinished", figures: {} };
  const { signal } = (conversation.running = new AbortController());
  conversation.problem = null;
  conversation.turns.push(turn);
  conversation.changed();
  let savedLength = 0;
  const saving = setInterval(() => {
    const length = turn.thought.length + turn.answer.length;
    if (length > savedLength) conversation.saveTurns();
    savedLength = length;
  }, SAVE_EVERY);
  try {
    const fields = { ...sampling(conversation.settings, model), messages: await messages(conversation) };
    await receive(api.chat(fields, signal), turn, () => conversation.changed());
    if (turn.ending === "length" && turn.figures.context >= model?.max_model_len) turn.ending = "full";
    return { turn };
  } catch (error) {
    turn.ending = signal.aborted ? "stopped" : "failed";
    if (signal.aborted) return { turn };
    conversation.problem = { error, isRetry: true };
    return { turn, error };
  } finally {
    clearInterval(saving);
  }
}

function sampling({ temperature, seed, thinking }, model) {
  return {
    model: model?.id,
    temperature: temperature === "" ? undefined : Number(temperature),
    seed: seed === "" ? undefined : Number(seed),
    enable_thinking: thinking && model?.supports_thinking ? thinking === "on" : undefined,
  };
}

/** All that the page shows, a question that got no answer included. */
async function messages({ settings, turns }) {
  const all = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  for (const turn of turns) {
    const urls = await Promise.all(turn.images.map(dataUrl));
    const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
    if (turn.question) parts.push({ type: "text", text: turn.question });
    all.push({ role: "user", content: urls.length ? parts : turn.question });
    if (hasOutput(turn)) {
      all.push({ role: "assistant", content: turn.answer, reasoning_content: turn.thought || undefined });
    }
  }
  return all;
}

/** Until the last chunk brings the true count, each chunk is taken for a token. */
async function receive(chunks, turn, onChange) {
  const sent = performance.now();
  const { figures } = turn;
  for await (const { choices, usage } of chunks) {
    for (const { delta, finish_reason: reason } of choices) {
      figures.last = (performance.now() - sent) / 1000;
      figures.first ??= figures.last;
      figures.tokens = (figures.tokens ?? 0) + 1;
      turn.thought += delta.reasoning_content ?? "";
      turn.answer += delta.content ?? "";
      turn.ending = reason ?? turn.ending;
    }
    if (usage) {
      figures.tokens = usage.completion_tokens;
      figures.context = usage.total_tokens;
      figures.prompt = usage.prompt_tokens;
      figures.cached = usage.prompt_tokens_details.cached_tokens;
      figures.drafts = usage.completion_tokens_details.accepted_prediction_tokens;
    }
    onChange();
  }
}
