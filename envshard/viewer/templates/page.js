// Follows a live run, keeps what the reader has opened, and plays frames.
"use strict";
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const memory = `open ${location.pathname}`;

function reopen() {
  for (const id of JSON.parse(sessionStorage.getItem(memory) ?? "[]")) {
    document.getElementById(id)?.setAttribute("open", "");
  }
}

function isInUse() {
  const fields = all("form input, form select");
  const isEdited = (field) => field === document.activeElement || field.value !== (field.defaultValue ?? field.value);
  return document.hidden || !getSelection().isCollapsed || fields.some(isEdited) || isPlaying;
}

// Only what differs is replaced, so the rest keeps its scroll position, its zoom and its frame.
function update(old, fresh) {
  const isAlike = old.nodeName === fresh.nodeName && old.id === fresh.id;
  if (!isAlike || old.nodeType !== Node.ELEMENT_NODE || old.matches("svg, form, pre, a, span, img")) {
    if (old.classList?.contains("large")) fresh.classList?.add("large");
    if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
  } else if (old.id === "player") {
    old.querySelector("input").max = fresh.querySelector("input").max;
  } else {
    if (old.className !== fresh.className) old.className = fresh.className;
    if (old.matches("meter")) old.value = fresh.value;
    const olds = [...old.childNodes], news = [...fresh.childNodes];
    news.forEach((child, at) => (olds[at] ? update(olds[at], child) : old.append(child)));
    olds.slice(news.length).forEach((child) => child.remove());
  }
}

async function follow() {
  try {
    if (isInUse()) return;
    const page = one("#page");
    const answer = await fetch(location.href, { headers: { "If-None-Match": page.dataset.version } });
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("#page");
    if (!fresh || isInUse()) return;
    page.dataset.version = fresh.dataset.version;
    update(page, fresh);
    reopen();
  } catch {
    // The server has gone, and may come back.
  } finally {
    setTimeout(follow, 2000);
  }
}

let isPlaying = false;

async function showFrame() {
  const player = one("#player"), number = one("#player input").valueAsNumber;
  const link = one("#player a"), trouble = one("#player .trouble"), image = one("#player img");
  const step = number + Number(player.dataset.first);
  link.textContent = `step ${step}`;
  link.href = `?step=${step}`;
  image.src = player.dataset.frames + number;
  trouble.hidden = await image.decode().then(() => true, () => !image.complete || image.naturalWidth > 0);
  if (!trouble.hidden) trouble.textContent = await (await fetch(image.src)).text();
  return trouble.hidden;
}

async function play(button) {
  const slider = one("#player input");
  isPlaying = !isPlaying;
  button.textContent = "Pause";
  if (isPlaying && slider.value === slider.max) slider.value = 0;
  while (isPlaying && slider.value !== slider.max) {
    slider.stepUp();
    const [isShown] = await Promise.all([showFrame(), new Promise((done) => setTimeout(done, 33))]);
    isPlaying &&= isShown;
  }
  isPlaying = false;
  button.textContent = "Play";
}

document.addEventListener("toggle", () => {
  sessionStorage.setItem(memory, JSON.stringify(all("details[open]").map((each) => each.id)));
}, true);
document.addEventListener("input", ({ target }) => target.matches("#player input") && showFrame());
document.addEventListener("click", ({ target }) => {
  if (target.matches("#player button")) play(target);
  if (target.matches("img")) target.classList.toggle("large");
  if (target.matches(".copy")) navigator.clipboard.writeText(target.previousElementSibling.textContent);
});
for (const name of ["pointerover", "focusin"]) {
  document.addEventListener(name, ({ target }) => {
    if (target.matches("svg a, circle")) target.closest("figure").querySelector("output").value = target.textContent;
  });
}

reopen();
// Pin the two episodes in the URL, since a live group's best and worst change while one reads.
if (one(".heads")) history.replaceState(null, "", one(".heads").dataset.query + location.hash);
if (performance.getEntriesByType("navigation")[0].type === "navigate") one(".chosen")?.scrollIntoView();
for (const output of all(".tests")) output.scrollTop = output.scrollHeight; // The summary is last.
if (one("#player")) showFrame();
setTimeout(follow, 2000);
