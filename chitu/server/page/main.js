// Joins the parts: which conversation is shown, and what the user's commands do to it.

import * as answer from "./answer.js";
import { Api } from "./api.js";
import { Composer } from "./composer.js";
import { newId } from "./conversation.js";
import { $, announce, ignoreDoubleClicks } from "./dom.js";
import { KeyForm } from "./key.js";
import { Library } from "./library.js";
import { notify, withdraw } from "./notices.js";
import { Settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Status } from "./status.js";
import * as storage from "./storage.js";
import { Transcript, describeEnding } from "./transcript.js";

let current = null; // the conversation that is shown
let prepared = null; // the conversation whose settings were last changed while it was empty
let shownProblem = null;
let frame = 0;
const deleted = []; // the latest last

const api = new Api();
const library = new Library({ onChange: show, onFork: explainFork });
const sidebar = new Sidebar({ onNew: newChat, onDelete: deleteChat });
const transcript = new Transcript({ onEdit: edit, onRetry: () => ask(answer.retry) });
const composer = new Composer({ onSend: () => ask(answer.send) });
const settings = new Settings({ onChange: changeSettings });
const keyForm = new KeyForm(api, { onSubmit: () => status.poll() });
const status = new Status(api, {
  isWaiting: () => Boolean(current.running),
  onKey: (isAccepted) => keyForm.settle(isAccepted),
  onModels: show,
});

/** A restart may have taken away the one that the conversation chose. */
function currentModel(conversation = current) {
  return status.models.find(({ id }) => id === conversation.settings.model) ?? status.models[0];
}

function show() {
  if (current.isDeleted) return open(newId());
  composer.show(current, currentModel()); // at once, or a keystroke could bring back a sent text
  frame ||= requestAnimationFrame(() => { // a layout for each token would freeze the page
    frame = 0;
    const { models } = status;
    transcript.show(current, (name) => models.length > 1 || (models.length && models[0].id !== name));
    settings.show(current.settings, models, currentModel());
    sidebar.show(library.list(), current.id);
    document.title = current.turns.length ? `${current.title} · chitu` : "chitu";
    showProblem();
  });
}

/** The address names the conversation, so that each tab comes back to its own. */
function open(id) {
  current = library.open(id, current?.settings ?? storage.read("settings"));
  history.replaceState(null, "", `#${id}`);
  withdraw("edit");
  withdraw("images");
  show();
}

function openAddress() {
  open(/^#(\w+)$/.exec(location.hash)?.[1] ?? newId());
  composer.focus();
}

function startChat() {
  history.pushState(null, "", `#${newId()}`);
  openAddress();
}

/** An empty conversation is not in the list, so this is the way back to its system prompt. */
function newChat() {
  startChat();
  if (prepared?.isEmpty) changeSettings(prepared.settings);
}

async function ask(how) {
  const conversation = current;
  if (!status.models.length) await status.poll(); // or the default model would answer, not the chosen
  await conversation.loaded;
  if (conversation.running) return;
  const asked = how(api, conversation, currentModel(conversation));
  if (!conversation.running) return; // there was nothing to ask
  withdraw("edit");
  transcript.follow();
  composer.focus();
  announce("Waiting for the answer.");
  status.poll();
  const turn = await asked;
  status.poll();
  if (conversation !== current || conversation.problem) return;
  requestAnimationFrame(() => { // after it has been drawn
    announce(`${$("article:last-child .answer")?.innerText ?? ""} ${describeEnding(turn)}`);
  });
}

function showProblem() {
  const last = current.turns.at(-1);
  const problem = current.problem ?? (last?.ending === "full" && !current.running ? last : null);
  if (problem === shownProblem) return;
  shownProblem = problem;
  if (!problem) return withdraw("request");
  const { error, isRetry } = problem;
  const tell = (text, action) => notify("request", text, { action, isError: true });
  const again = { label: "Retry", run: () => ask(isRetry ? answer.retry : answer.send) };
  if (!error || error.code === "context_length_exceeded" || error.status === 413) {
    const limit = error?.status === 413 ? error.message : `The model reads at most ${currentModel()?.max_model_len} tokens.`;
    if (!current.turns.length) tell(`This message is too long. ${limit}`);
    else tell(`This conversation is full. ${limit}`, { label: "Start a new chat", run: moveToNewChat });
  } else if (error.status === 401) {
    tell("The message was not sent, for lack of a valid API key.", again);
  } else {
    tell(isRetry ? error.message : `${error.message} Your message is back in the box.`, again);
  }
}

function moveToNewChat() {
  const full = current;
  startChat();
  current.takeBack({ question: full.text, images: full.images });
  current.saveTurns();
  Object.assign(full, { text: "", images: [], problem: null });
  full.saveDraft();
  full.saveTurns();
}

/** The last question returns to the box. An earlier one does so in a copy, which spares the rest. */
function edit(index) {
  const { turns, text, images } = current;
  const earlier = turns.slice(0, index);
  if (index < turns.length - 1) {
    startChat();
    notify("edit", "You are editing a copy. The whole conversation is still in the list.");
  } else {
    const undo = () => {
      if (current.turns !== earlier) startChat(); // another tab has gone on from the edit
      else if (current.text === edited) Object.assign(current, { text, images });
      current.turns = turns;
      current.saveDraft();
      current.saveTurns();
    };
    notify("edit", "The question is back in the box.", { action: { label: "Undo", run: undo } });
  }
  Object.assign(current, { turns: earlier, problem: null });
  current.takeBack(turns[index]);
  current.saveTurns();
  const edited = current.text;
  $("#prompt").focus();
}

async function deleteChat(id) {
  const conversation = library.open(id);
  await conversation.delete();
  current.saveAgain(); // there may be room now
  deleted.push(conversation);
  offerUndo();
  $('[data-topic="deleted"] .action').focus(); // the button that had the focus is gone
}

function offerUndo() {
  const conversation = deleted.at(-1);
  if (!conversation) return;
  const run = () => {
    deleted.pop().restore();
    open(conversation.id);
    offerUndo();
  };
  const onDismiss = () => deleted.splice(0);
  notify("deleted", `Deleted “${conversation.title}”.`, { action: { label: "Undo", run }, onDismiss });
}

function changeSettings(change) {
  current.settings = { ...current.settings, ...change };
  prepared = current.isEmpty ? current : null;
  storage.write("settings", current.settings); // for the next new tab
  current.saveDraft();
}

function explainFork(conversation) {
  if (conversation === current) open(conversation.id);
  notify("fork", "Another tab changed this conversation too, so the list now has both versions.");
}

$("#unloaded").remove();
ignoreDoubleClicks();
addEventListener("hashchange", openAddress);
openAddress();
status.poll();
