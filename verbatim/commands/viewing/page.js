"use strict";
// Text from a model is only ever assigned to textContent.
const runs = JSON.parse(document.getElementById("data").textContent);
const images = new Map(Object.entries(JSON.parse(document.getElementById("images").textContent)));
const form = document.querySelector("form");
const list = document.getElementById("episodes");
const AT_ONCE = 32;
const ONLY = {
  flat: (episode) => episode.is_flat,
  varied: (episode) => !episode.is_flat,
  drift: (episode) => episode.has_drift,
  unscored: (episode) => episode.reward === null,
  cut: (episode) => episode.finish_reason === "length",
};

function element(kind, className, text = "") {
  return Object.assign(document.createElement(kind), { className, textContent: text });
}

function visible(text) {
  const spelt = text.replace(/[^\P{C}\n\t]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
  return spelt.replaceAll("\n", "↵\n");
}

function token([id, text, mask, logprob, version, isTag, becomes, chunk, teacher, reads]) {
  const classes = [mask && "own", logprob < -3 && "rare", isTag && "tag", becomes && "drift", chunk === 0 && "unscored"];
  const span = element("span", classes.filter(Boolean).join(" "), visible(reads ?? text));
  if (images.has(reads)) span.replaceChildren(Object.assign(new Image(), { src: images.get(reads), alt: reads }));
  span.dataset.id = id;
  span.title = [
    `ID ${id}, mask ${mask}`,
    reads != null && `bytes ${visible(text)}`,
    logprob != null && `logprob ${logprob}, version ${version}`,
    teacher != null && `teacher's logprob of its chunk ${teacher}`,
    becomes && `encoded again, this stretch would be [${becomes.join(", ")}]`,
  ].filter(Boolean).join(", ");
  return span;
}

function article(episode) {
  const figure = (value) => (value === null ? "none" : value.toFixed(3));
  const parts = Object.entries(episode.rewards);
  const notes = [
    `group ${episode.group}, episode ${episode.episode}, prompt_id ${episode.prompt_id}`,
    episode.task && `task ${episode.task}`,
    ...(parts.length > 1 ? parts.map(([name, value]) => `${name} ${figure(value)}`) : []),
    episode.advantage !== null && `advantage ${figure(episode.advantage)}`,
    episode.answer && `answer ${episode.answer}`,
    episode.finish_reason,
    episode.is_flat && "flat group",
    !episode.trainable && "not trained",
    episode.extras,
  ];
  const facts = element("div", "facts", visible(notes.filter(Boolean).join(" · ")));
  if (parts.length) facts.prepend(element("b", "", `reward ${figure(episode.reward)} `));
  const whole = element("article", "");
  whole.append(facts);
  if (episode.error) whole.append(element("div", "facts tokens", visible(episode.error)));
  const lines = episode.rows.map((row, index) => {
    if (episode.branches.length) whole.append(element("div", "facts", visible(episode.branches[index])));
    const line = whole.appendChild(element("div", "tokens"));
    for (const fields of row) line.append(token(fields));
    return line;
  });
  if (episode.left_out) {
    const note = `… ${episode.left_out.tokens} tokens are left out here to keep this page small. “verbatim inspect” shows all.`;
    (lines[episode.left_out.after_rows - 1] ?? facts).after(element("div", "facts", note));
  }
  return whole;
}

function append(episodes) {
  list.append(...episodes.slice(0, AT_ONCE).map(article));
  if (episodes.length > AT_ONCE) {
    const more = list.appendChild(element("button", "", `Show more of the other ${episodes.length - AT_ONCE}`));
    more.onclick = () => (more.remove(), append(episodes.slice(AT_ONCE)));
  }
}

function show(choice) {
  form.run.value = choice.get("run") in runs ? choice.get("run") : 0;
  const all = runs[form.run.value];
  const steps = [...new Set(all.map((episode) => String(episode.step)))];
  form.step.replaceChildren(...steps.map((step) => new Option(step)));
  if (steps.includes(choice.get("step"))) form.step.value = choice.get("step");
  for (const name of ["only", "order", "text"]) form[name].value = choice.get(name) ?? "";
  list.className = (form.ids.checked = choice.has("ids")) ? "ids" : "";

  const own = all.filter((episode) => String(episode.step) === form.step.value);
  const says = (row) => row.map((fields) => fields[9] ?? fields[1]).join("").includes(form.text.value);
  const found = own.filter((episode) => (ONLY[form.only.value]?.(episode) ?? true) && episode.rows.some(says));
  const sign = { best: -1, worst: 1 }[form.order.value];
  if (sign) found.sort((a, b) => (a.reward === null) - (b.reward === null) || sign * (a.reward - b.reward));
  document.getElementById("count").textContent =
    `${found.length} of the ${own.length} episodes that this page holds of the step. “verbatim inspect” reads all.`;
  list.replaceChildren();
  append(found);
}

// The choice is kept in the address, so that a view can be sent to someone.
const fromAddress = () => show(new URLSearchParams(location.hash.slice(1)));
form.oninput = () => {
  const choice = new URLSearchParams(new FormData(form));
  history.replaceState(null, "", `#${choice}`);
  show(choice);
};
form.onsubmit = (event) => event.preventDefault();
list.onpointerover = ({ target }) => target.title && (document.getElementById("detail").textContent = target.title);
window.onhashchange = fromAddress;
fromAddress();
