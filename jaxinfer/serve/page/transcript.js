// Draws the open chat, and keeps its end in view unless the reader has scrolled away or is selecting.

import { isSent, skippedOn } from "./context.js";
import { button, byId, element, keepingSelection, patch, plural } from "./dom.js";
import { thumbnail } from "./images.js";
import { renderMarkdown } from "./markdown.js";
import { served } from "./panel.js";

const END_PIXELS = 30;
const ENDINGS = {
  writing: "Unfinished: another tab is writing it, or was closed",
  interrupted: "Cut off when the page was closed or reloaded",
  stopped: "Stopped",
  edited: "Edited by you",
};
const LIMITS = { length: "reached the length limit", full: "cut off, since the context is full" };

const [log, scroller, latest] = ["messages", "scroller", "latest"].map(byId);
let drawn = { chat: null, views: [] };
let isFollowing = true;
let lastTop = 0;

export const formatSpeed = (speed) => `${speed.toFixed(speed < 100 ? 1 : 0)} tokens/s`;
export const indexOf = (node) => [...log.children].indexOf(node.closest("article"));

export function drawTranscript({ chat, path, versions }, { runningId, editingId }) {
  if (chat !== drawn.chat) {
    log.replaceChildren();
    drawn = { chat, views: [] };
    follow();
  }
  const skipped = skippedOn(path);
  const views = path.map((message, index) => ({
    message,
    version: versions[index].indexOf(message) + 1,
    versionCount: versions[index].length,
    isLeftOut: Boolean(message.content) && !isSent(path, index, skipped),
    isLast: index === path.length - 1,
    canDrop: index === path.length - 1 && index - 1 > skipped,
    canAnswer: path[index - 1]?.role === "user",
    isLocked: Boolean(runningId),
    isRunning: message.id === runningId,
    isEditing: message.id === editingId,
    otherModel: served.model && message.model !== served.model ? message.model : undefined,
  }));
  noteScrolling();
  keepingSelection(log, () => {
    views.forEach((view, index) => {
      const before = drawn.views[index];
      if (!before) log.append(article(view));
      else if (Object.keys(view).some((key) => view[key] !== before[key])) patch(log.children[index], article(view));
    });
    while (log.children.length > views.length) log.lastChild.remove();
  });
  drawn.views = views;
  keepEndInView();
}

function article(view) {
  const { message, isRunning } = view;
  if (view.isEditing) return element("article", { className: "editing" }, editor(message));
  const className = message.role + (view.isLeftOut ? " left-out" : "");
  if (message.role === "user") {
    const images = message.images && element("div", { className: "images" }, ...message.images.map(thumbnail));
    const body = message.content && element("div", { className: "body" }, message.content);
    return element("article", { className }, images, body, actions(view));
  }
  const summary = element("summary", {}, isRunning && !message.content ? "Reasoning…" : "Reasoning");
  return element(
    "article",
    { className, ariaBusy: String(isRunning) },
    element("details", { hidden: !message.reasoning }, summary, element("p", {}, message.reasoning)),
    element("div", { className: "body" }, renderMarkdown(message.content)),
    footer(view),
    actions(view),
  );
}

function footer({ message, isRunning, otherModel }) {
  const { status, error, content, tokens, tokensPerSecond, secondsToFirstToken } = message;
  if (isRunning) return element("footer", {}, !tokens && "Waiting for the first token");
  if (error) return element("footer", { className: "error", role: "alert" }, error);
  if (Object.hasOwn(ENDINGS, status)) return element("footer", {}, ENDINGS[status]);
  const notes = [
    !content && "No answer was written",
    tokens && plural(tokens, "token"),
    tokensPerSecond && formatSpeed(tokensPerSecond),
    secondsToFirstToken && `first token in ${secondsToFirstToken.toFixed(2)} s`,
    Object.hasOwn(LIMITS, status) && LIMITS[status],
    otherModel,
  ];
  return element("footer", {}, notes.filter(Boolean).join(" · "));
}

function actions({ message, version, versionCount, isLast, isLocked, isRunning, canDrop, canAnswer }) {
  if (isRunning) return element("div", { className: "actions" });
  // A button that is `disabled` would lose the focus.
  const changing = (name, label, properties, isOff = false) =>
    button(name, label, { ariaDisabled: String(isLocked || isOff), ...properties });
  const { role, content, status, error } = message;
  const needsRoom = canDrop && ["overflow", "full"].includes(status);
  const stepper = element(
    "span",
    { className: "versions", hidden: versionCount < 2 },
    changing("previous", "‹", { ariaLabel: "Previous version", className: "repeats" }, version === 1),
    `${version} / ${versionCount}`,
    changing("next", "›", { ariaLabel: "Next version", className: "repeats" }, version === versionCount),
  );
  return element(
    "div",
    { className: "actions" },
    // On the side away from the margin, so that a new version does not move the other buttons.
    role === "user" && stepper,
    needsRoom && changing("drop", "Drop the oldest turns and retry", { className: "primary" }),
    content && button("copy", "Copy", { ariaLabel: role === "user" ? "Copy what you wrote" : "Copy reply" }),
    content && changing("edit", "Edit", { ariaLabel: role === "user" ? "Edit what you wrote" : "Edit reply" }),
    role === "assistant" && canAnswer && changing("regenerate", error ? "Retry" : "Regenerate"),
    role === "user" && isLast && changing("answer", "Answer"),
    role === "assistant" && stepper,
  );
}

function editor({ role, content }) {
  return element(
    "form",
    {},
    element("textarea", { defaultValue: content, ariaLabel: "Edited text", required: true, dir: "auto" }),
    element("span", {}, "The earlier version is kept."),
    button("cancel", "Cancel"),
    element("button", { className: "primary" }, role === "user" ? "Save and send" : "Save"),
  );
}

const pixelsToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

function noteScrolling() {
  // Only the reader moves the view up and away from the end. A taller message box or a new line moves the end.
  if (scroller.scrollTop < lastTop && pixelsToEnd() > 1) isFollowing = false;
  else if (scroller.scrollTop > lastTop && pixelsToEnd() < END_PIXELS) isFollowing = true;
  lastTop = scroller.scrollTop;
  latest.hidden = isFollowing || pixelsToEnd() < END_PIXELS;
}

function keepEndInView() {
  const selection = getSelection();
  const isReading = (!selection.isCollapsed && log.contains(selection.anchorNode)) || log.querySelector(".editing");
  if (isFollowing && !isReading) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  latest.hidden = pixelsToEnd() < END_PIXELS;
}

export function follow() {
  if (log.contains(getSelection().anchorNode)) getSelection().removeAllRanges();
  isFollowing = true;
  keepEndInView();
}

/** The next drawing leaves the view where it is. */
export function stay() {
  isFollowing = false;
}

scroller.addEventListener("scroll", noteScrolling);
new ResizeObserver(keepEndInView).observe(scroller);
