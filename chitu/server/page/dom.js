// Small things that every view needs.

export const $ = (selector, root = document) => root.querySelector(selector);

export const fromTemplate = (id) => $(`#${id}`).content.firstElementChild.cloneNode(true);

/** Changes only the characters that differ, so that a selection in the others stays. */
export function setText(node, text) {
  const data = node instanceof Text ? node : (node.firstChild ?? node.appendChild(new Text()));
  const old = data.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same += 1;
  data.replaceData(same, old.length - same, text.slice(same));
}

/** Says something to a screen reader. */
export function announce(text) {
  $("#announcer").replaceChildren(text);
}

/** navigator.clipboard would do, but plain http from another host has none. */
export function copy(text, button) {
  const holder = Object.assign(document.createElement("textarea"), { value: text, readOnly: true, className: "unseen" });
  document.body.append(holder);
  holder.select();
  const outcome = document.execCommand("copy") ? "Copied" : "Not copied";
  holder.remove();
  button.focus({ preventScroll: true });
  setText(button, outcome);
  announce(outcome);
  setTimeout(() => setText(button, "Copy"), 1500);
}

/** A double click's second half would land on whatever the first put in the button's place. */
export function ignoreDoubleClicks() {
  let last = { timeStamp: -Infinity };
  const filter = (event) => {
    const isNear = Math.hypot(event.x - last.x, event.y - last.y) < 20;
    const isDoubleTap = event.pointerType === "touch" && isNear && event.timeStamp - last.timeStamp < 350;
    last = event;
    if ((event.detail > 1 || isDoubleTap) && event.target.closest("button")) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  document.addEventListener("click", filter, { capture: true });
}
