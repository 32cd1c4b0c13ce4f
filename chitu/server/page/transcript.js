// Shows a conversation's turns, and keeps the newest text in view.

import { hasOutput } from "./answer.js";
import { $, copy, fromTemplate, setText } from "./dom.js";
import { showImages } from "./images.js";
import { showMarkdown } from "./markdown.js";

const ENDINGS = {
  unfinished: "This answer is unfinished.",
  stopped: "Stopped.",
  failed: "This answer broke off.",
  length: "This answer reached the length limit.",
  full: "This answer filled the model's context.",
};

export class Transcript {
  #conversation = null;
  #isFollowing = true;

  constructor({ onEdit, onRetry }) {
    $("#turns").addEventListener("click", ({ target }) => {
      const button = target.closest("button");
      if (!button) return;
      const index = [...$("#turns").children].indexOf(button.closest("article"));
      const code = button.closest(".code")?.querySelector("code");
      if (button.matches(".edit")) onEdit(index);
      else if (button.matches(".retry")) onRetry();
      else copy(code?.textContent ?? this.#conversation.turns[index].answer, button);
    });

    // Only scrolling up stops the following: text that grows, or a box that does, must not.
    const scroller = $("#scroller");
    let top = 0;
    const noteScroll = () => {
      if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8) this.#isFollowing = true;
      else if (scroller.scrollTop < top) this.#isFollowing = false;
      top = scroller.scrollTop;
    };
    scroller.addEventListener("scroll", noteScroll);
    const resizes = new ResizeObserver(() => {
      if (this.#isFollowing) this.follow();
      top = scroller.scrollTop;
    });
    resizes.observe(scroller);
    resizes.observe($("#transcript"));
  }

  follow() {
    this.#isFollowing = true;
    $("#scroller").scrollTop = $("#scroller").scrollHeight;
  }

  /** `namesModel` says whether an answer needs its model's name. */
  show(conversation, namesModel) {
    const list = $("#turns");
    if (conversation !== this.#conversation) {
      this.#conversation = conversation;
      list.replaceChildren();
      this.follow();
    }
    const { settings, turns, running } = conversation;
    $("#system").hidden = !settings.system.trim();
    setText($("#system span"), settings.system);
    turns.forEach((turn, index) => {
      const element = list.children[index] ?? list.appendChild(fromTemplate("turn"));
      const isLast = index === turns.length - 1;
      showTurn(element, turn, isLast && Boolean(running), namesModel(turn.model));
      $(".edit", element).hidden = isLast && Boolean(running);
      $(".retry", element).hidden = !isLast || Boolean(running);
    });
    while (list.children.length > turns.length) list.lastChild.remove();
  }
}

function showTurn(element, turn, isRunning, isNamed) {
  showImages($(".images", element), turn.images);
  setText($(".question", element), turn.question);
  $(".reply", element).setAttribute("aria-busy", isRunning);
  $("details", element).hidden = !turn.thought;
  setText($("summary", element), isRunning && !turn.answer ? "Reasoning…" : "Reasoning");
  setText($(".thought", element), turn.thought.trim());
  showMarkdown($(".answer", element), turn.answer);
  setText($(".ending", element), isRunning ? "" : describeEnding(turn));
  setText($(".figures", element), describeFigures(turn.figures, isNamed && turn.model));
  $(".under .copy", element).hidden = isRunning || !turn.answer;
}

export function describeEnding(turn) {
  if (hasOutput(turn)) return ENDINGS[turn.ending] ?? "";
  const start = turn.ending === "stopped" ? "Stopped before any answer." : "There is no answer.";
  return `${start} The model will see this question with the next one.`;
}

function describeFigures({ first, last, tokens, prompt, cached, drafts }, model) {
  if (first === undefined) return "";
  const isExact = prompt !== undefined;
  const about = isExact ? "" : "≈ ";
  const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
  const figures = [
    model,
    `first token ${first.toFixed(2)} s`,
    last > first && `${about}${((tokens - 1) / (last - first)).toFixed(1)} tokens/s`,
    about + count(tokens, "token"),
    isExact && `${cached} of ${prompt} cached`,
    isExact && `${count(drafts, "draft")} accepted`,
  ];
  // A line breaks only between two figures.
  return figures.filter(Boolean).map((figure) => figure.replaceAll(" ", "\u00a0")).join("\u00a0· ");
}
