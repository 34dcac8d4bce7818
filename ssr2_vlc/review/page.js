// Drawing the state of corrections.js, and the pointer and keyboard that change it.
// All text goes in through textContent and attributes, so a name is never markup.

const PAGE = 200; // photos that a class shows at a time
const ARRIVALS = 24; // photos that it shows, until it is opened, of those that were moved into it

const byId = (id) => document.getElementById(id);
const hints = new Map(run.classes.map((card) => [card.id, card]));
const thumbnails = new Map([...document.querySelectorAll("figure[data-row]")].map((f) => [+f.dataset.row, f.firstChild.src]));
const selected = new Set();
const opened = new Map(); // how many of its photos a class shows, once it has been opened
const drawn = new WeakMap(); // what each card shows, so that only those that change are drawn again
let proposed = new Set(); // the photos that Split has selected, which their class shows first
let lastClicked = null;
let enlarged = null; // the rows that the enlarged view steps through, and its index among them

const counted = (n, thing) => `${n.toLocaleString("en")} ${thing}${n === 1 ? "" : "s"}`;
const rowOf = (element) => +element.dataset.row;

// Drawing

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function fileAddress(row) {
  const path = pathOf(row).startsWith("/") ? pathOf(row) : `/${pathOf(row).replaceAll("\\", "/")}`;
  const encode = (part) => (typeof part === "string" ? encodeURI(part).replace(/[#?]/g, encodeURIComponent) : `%${part[0].toString(16)}`);
  return `file://${asBytes(path).map(encode).join("")}`;
}

function caption(row, withName) {
  const place = state.place[row];
  if (place === OUTLIER) return `${nameOf(run.cluster[row]) ?? ""}?`;
  const mark = state.labelled[row] ? "✓" : `${run.confidence[row]}%`;
  return withName ? `${mark} ${nameOf(place)}` : mark;
}

function figure(row, withName) {
  const element = make("figure", { title: pathOf(row), tabIndex: -1, role: "checkbox", ariaChecked: selected.has(row) });
  element.dataset.row = row;
  const image = make("img", { loading: "lazy", decoding: "async", alt: run.file[row] });
  image.src = thumbnails.get(row) || run.previews[row] || fileAddress(row);
  element.append(image, make("button", { className: "enlarge", tabIndex: -1, ariaLabel: "Enlarge" }, "⤢"));
  if (frames[row] > 1) element.append(make("span", { className: "frames" }, `×${frames[row]}`));
  element.append(make("figcaption", {}, caption(row, withName)));
  return element;
}

function strip(title, rows, withName = false) {
  if (!rows.length) return "";
  const figures = rows.map((row) => figure(row, withName));
  return make("div", {}, title && make("h4", {}, title), make("div", { className: "strip" }, ...figures));
}

function button(label, onclick, disabled = false) {
  return make("button", { onclick, disabled, tabIndex: -1 }, label);
}

function photoStrips(place, rows) {
  const leaving = rows.filter((row) => proposed.has(row));
  const others = rows.filter((row) => !proposed.has(row));
  const first = strip("These would leave: check them, and press Split again", leaving);
  if (opened.has(place)) {
    others.sort((a, b) => state.labelled[a] - state.labelled[b] || run.confidence[a] - run.confidence[b]);
    return [first, strip("Most doubtful first", others.slice(0, opened.get(place)))];
  }

  const isHere = (row) => state.place[row] === place && !proposed.has(row);
  const typical = (hints.get(place)?.typical ?? []).filter(isHere);
  const doubtful = (hints.get(place)?.doubtful ?? []).filter(isHere);
  const rest = others.filter((row) => !typical.includes(row) && !doubtful.includes(row));
  const arrived = rest.filter((row) => state.corrected[row] && guessFor(row) !== place);
  arrived.sort((a, b) => state.corrected[b] - state.corrected[a]).splice(ARRIVALS);
  const filling = typical.length ? [] : rest.filter((row) => !arrived.includes(row)).slice(0, place < 0 ? ARRIVALS : 6);
  return [first, strip("Most typical", typical), strip("Most doubtful", doubtful), strip("Moved here", arrived), strip("", filling)];
}

function drawSummary(card, place, rows) {
  const summary = card.querySelector("p");
  summary.dataset.words ??= summary.textContent.split(" · ").slice(1).join(" · ");
  const labelled = rows.filter((row) => state.labelled[row]).length;
  let text = counted(rows.length, "photo");
  if (place === OUTLIER) text += " that seem to belong to no class";
  if (place >= 0 && labelled) text += `, ${labelled.toLocaleString("en")} labelled`;
  summary.textContent = [text, summary.dataset.words].filter(Boolean).join(" · ");
  if (place >= 0) card.querySelector("h3").textContent = nameOf(place) ?? "";
}

function drawHint(card, place, groups) {
  const hint = card.querySelector(".hint");
  if (!hint) return;
  const { close, mixed } = hints.get(place);
  const sentences = [];
  if (groups.get(close)?.length && close >= 0) sentences.push(`Close to ${nameOf(close)}.`);
  if (mixed) sentences.push("Looks mixed.");
  hint.textContent = sentences.join(" ");
}

function drawCard(card, place, rows) {
  const shown = rows.map((row) => [row, caption(row), proposed.has(row)]);
  const content = JSON.stringify([nameOf(place), opened.get(place), shown]);
  if (drawn.get(card) === content) return;
  drawn.set(card, content);
  card.hidden = place !== OUTLIER && !rows.length;
  drawSummary(card, place, rows);

  const strips = make("div", { className: "strips" }, ...photoStrips(place, rows));
  const show = (count) => () => {
    count ? opened.set(place, count) : opened.delete(place);
    draw();
  };
  const buttons = place >= 0 ? classButtons(place, rows) : [];
  if (strips.querySelectorAll("figure").length < rows.length) {
    buttons.push(button(opened.has(place) ? "Show more" : "Show all", show((opened.get(place) ?? 0) + PAGE)));
  }
  if (opened.has(place)) buttons.push(button("Show fewer", show(0)));
  card.querySelector(".actions")?.remove();
  card.querySelector(".strips").replaceWith(strips, make("div", { className: "actions" }, ...buttons));
}

function cardOf(place) {
  if (place < 0) return byId(place === JUNK ? "junk" : "strays");
  if (!byId(`c${place}`)) {
    const parts = [make("h3"), make("p"), make("div", { className: "strips" })];
    byId("new-classes").prepend(make("article", { id: `c${place}`, className: "new" }, ...parts));
  }
  return byId(`c${place}`);
}

function drawHeadings(groups) {
  const count = (kind) => document.querySelectorAll(`article.${kind}:not([hidden])`).length;
  document.title = byId("title").textContent = `${count("new")} new and ${count("known")} known classes`;
  byId("none-new").hidden = count("new") > 0;
  const rows = [...groups.values()].flat();
  const labelled = rows.filter((row) => state.labelled[row]).length;
  byId("counts").textContent = `${counted(rows.length, "photo")}, ${labelled.toLocaleString("en")} labelled.`;
}

function drawMap() {
  for (const point of document.querySelectorAll(".map a")) {
    const place = state.place[run.standIn[rowOf(point)]];
    const card = cardOf(place);
    const colour = place < 0 ? "#888" : card.style.borderLeftColor || "currentColor";
    point.setAttribute("href", `#${card.id}`);
    point.querySelector("title").textContent = nameOf(place) ?? "outlier";
    point.firstChild.setAttribute("stroke", colour);
    point.firstChild.setAttribute("fill", card.className === "known" ? "transparent" : colour);
  }
}

function drawBar() {
  for (const element of document.querySelectorAll("figure[role]")) element.ariaChecked = selected.has(rowOf(element));
  const warning = unstored.size ? ". This browser cannot keep them: save before you leave" : "";
  byId("status").textContent = selected.size ? `${selected.size} selected` : counted(standing().length, "correction") + warning;
  for (const id of ["confirm", "move", "mark", "unlabel"]) byId(id).disabled = !selected.size;
  byId("undo").disabled = !standing().length;
  byId("redo").disabled = !toRedo();
  byId("command").hidden = !run.command;
  byId("command").querySelector("code").textContent = run.command + (standing().length ? ` --labelled ${labelsFileName()}` : "");
}

function drawEnlarged() {
  const row = enlarged.rows[enlarged.index];
  const image = byId("large").querySelector("img");
  image.onerror = () => {
    image.onerror = null;
    image.src = run.previews[row] || thumbnails.get(row) || "";
  };
  image.src = fileAddress(row);
  byId("large-class").textContent = `${caption(row, true)} (${enlarged.index + 1} of ${enlarged.rows.length})`;
  byId("large-path").textContent = pathOf(row);
}

// Tab reaches one photo of the page, and then the buttons of its class. The arrows reach the others.
function makeTabStop(element) {
  for (const stop of document.querySelectorAll("article [tabindex='0']")) stop.tabIndex = -1;
  const card = element.closest("article");
  const photo = element.matches("figure") ? element : card.querySelector("figure");
  for (const stop of [photo, ...card.querySelectorAll(".actions button")]) {
    if (stop) stop.tabIndex = 0;
  }
}

function draw() {
  const focusedCard = document.activeElement.closest("article");
  const cardsFromThere = [...document.querySelectorAll("article")];
  cardsFromThere.splice(0, Math.max(0, cardsFromThere.indexOf(focusedCard)));
  const stopsOf = (card) => [...card.querySelectorAll("figure, .actions button:enabled")];
  const position = focusedCard ? stopsOf(focusedCard).indexOf(document.activeElement) : 0;

  const places = [...document.querySelectorAll("article.new, article.known")].map((card) => +card.id.slice(1));
  const groups = new Map([OUTLIER, JUNK, ...places].map((place) => [place, []]));
  for (let row = 0; row < COUNT; row++) {
    if (!groups.has(state.place[row])) groups.set(state.place[row], []);
    if (frames[row]) groups.get(state.place[row]).push(row);
  }
  for (const [place, rows] of groups) {
    drawCard(cardOf(place), place, rows);
    drawHint(cardOf(place), place, groups);
  }
  byId("suggested")?.querySelector(".strips").replaceChildren(strip("", run.labelNext, true));
  drawHeadings(groups);
  drawMap();
  drawBar();
  if (enlarged) drawEnlarged();

  // The keyboard's place outlasts the drawing.
  if (focusedCard && (focusedCard.hidden || !focusedCard.contains(document.activeElement))) {
    const stops = stopsOf(cardsFromThere.find((card) => !card.hidden && stopsOf(card).length) ?? focusedCard);
    stops.slice(0, Math.max(position, 0) + 1).at(-1)?.focus({ preventScroll: true });
  }
  const first = document.querySelector("article:not([hidden]) figure");
  if (first && !document.querySelector("article:not([hidden]) figure[tabindex='0']")) makeTabStop(first);
}

// Correcting

// `work`, and then the page as it has left it.
function changing(work) {
  return (...values) => {
    work(...values);
    if (!enlarged) selected.clear();
    proposed = new Set();
    draw();
  };
}

// `objection` gives the reason why a name will not do, or nothing.
function ask(question, suggestion, then, objection = () => "") {
  const dialog = byId("ask");
  const input = dialog.querySelector("input");
  const inUse = [...new Set(state.place)].filter((place) => place >= 0);
  dialog.querySelector("span").textContent = question;
  byId("names").replaceChildren(...inUse.map((place) => make("option", { value: nameOf(place) })));
  byId("objection").textContent = "";
  input.value = suggestion;
  dialog.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    const name = event.submitter.value ? clean(input.value) : "";
    refresh();
    byId("objection").textContent = name && objection(name);
    if (byId("objection").textContent) return;
    dialog.close();
    if (name) changing(then)(name);
  };
  dialog.showModal();
  input.select();
}

function rename(place, rows) {
  const objection = (name) => ([undefined, place].includes(findClass(name)) ? "" : "Another class has that name. To join the two, use Merge.");
  ask(`Label these ${counted(rows.length, "photo")} as:`, nameOf(place), (name) => correct({ rows, place, name }), objection);
}

function merge(place, rows) {
  const close = hints.get(place)?.close;
  const suggestion = close >= 0 && members(close).length ? nameOf(close) : "";
  const objection = (name) => ([undefined, place].includes(findClass(name)) ? "No other class has that name." : "");
  const question = `Label these ${counted(rows.length, "photo")} as another class:`;
  ask(question, suggestion, (name) => moveTo(rows, name, { mergedFrom: place }), objection);
}

// What the last Merge brought in, or else the half that differs most: without its labelled photos, if that leaves any.
function likelyToLeave(place, rows) {
  const merged = new Set(state.merges.findLast((merge) => merge.into === place)?.rows);
  const half = rows.filter((row) => run.half[row] && run.cluster[row] === place);
  const choices = [rows.filter((row) => merged.has(row)), half.filter((row) => !state.labelled[row]), half];
  return choices.find((part) => part.length && part.length < rows.length) ?? rows.slice(-1);
}

// The selected photos leave. With none selected it only selects some, for the person to check.
function split(place, rows) {
  const leaving = rows.filter((row) => selected.has(row));
  if (leaving.length) {
    ask(`Label the ${leaving.length} of ${rows.length} photos that leave as:`, `${nameOf(place)} 2`, (name) => moveTo(leaving, name));
    return;
  }
  proposed = new Set(likelyToLeave(place, rows));
  selected.clear();
  proposed.forEach((row) => selected.add(row));
  draw();
}

function classButtons(place, rows) {
  const isAccepted = rows.every((row) => state.labelled[row]);
  return [
    button("Accept", changing(() => confirmRows(rows)), isAccepted),
    button("Rename…", () => rename(place, rows)),
    button("Merge…", () => merge(place, rows)),
    button("Split…", () => split(place, rows), rows.length < 2),
  ];
}

// On the enlarged photo, or else on the selected ones.
function onPhotos(work) {
  return () => {
    const rows = enlarged ? [enlarged.rows[enlarged.index]] : [...selected];
    if (rows.length) work(rows);
  };
}

function save() {
  refresh();
  draw();
  make("a", { href: URL.createObjectURL(labelsFile()), download: labelsFileName() }).click();
}

const COMMANDS = {
  confirm: onPhotos(changing(confirmRows)),
  move: onPhotos((rows) => ask("Move to this class, or to a new one:", "", (name) => moveTo(rows, name))),
  mark: onPhotos(changing((rows) => correct({ rows, place: JUNK }))),
  unlabel: onPhotos(changing((rows) => correct({ rows, place: null }))),
  undo: changing(undo),
  redo: changing(redo),
  save,
};
const KEYS = { c: "confirm", m: "move", j: "mark", u: "unlabel", z: "undo", y: "redo", s: "save" };

// Pointer and keyboard

const visiblePhotos = () => [...document.querySelectorAll("article:not([hidden]) figure")];

function enlarge(element) {
  const photos = visiblePhotos();
  enlarged = { rows: photos.map(rowOf), index: photos.indexOf(element) };
  drawEnlarged();
  if (!byId("large").open) byId("large").showModal();
}

function stepEnlarged(by) {
  enlarged.index = Math.min(Math.max(enlarged.index + by, 0), enlarged.rows.length - 1);
  drawEnlarged();
}

function toggle(element, asRange) {
  const card = [...element.closest("article").querySelectorAll("figure")];
  const ends = [card.indexOf(element), card.indexOf(asRange && card.includes(lastClicked) ? lastClicked : element)];
  const select = !selected.has(rowOf(element));
  for (const other of card.slice(Math.min(...ends), Math.max(...ends) + 1)) {
    select ? selected.add(rowOf(other)) : selected.delete(rowOf(other));
  }
  lastClicked = element;
  drawBar();
}

// The photo beside this one, or the nearest in the line above or below.
function neighbour(element, key) {
  const photos = visiblePhotos();
  const here = photos.indexOf(element);
  if (key === "ArrowLeft" || key === "ArrowRight") return photos[here + (key === "ArrowLeft" ? -1 : 1)];
  const box = (photo) => photo.getBoundingClientRect();
  const ahead = key === "ArrowDown" ? photos.slice(here + 1, here + 60) : photos.slice(0, here).reverse().slice(0, 60);
  const elsewhere = ahead.filter((photo) => Math.abs(box(photo).top - box(element).top) > box(element).height / 2);
  const line = elsewhere.filter((photo) => Math.abs(box(photo).top - box(elsewhere[0]).top) < box(element).height / 2);
  const distance = (photo) => Math.abs(box(photo).left - box(element).left);
  return line.sort((a, b) => distance(a) - distance(b))[0];
}

function workFor(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const photo = event.target.closest("figure[role]");
  if (key === "z" && event.shiftKey) return COMMANDS.redo;
  if (event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z" && key !== "y")) return null;
  if (Object.hasOwn(KEYS, key)) return COMMANDS[KEYS[key]];
  if (enlarged) return { ArrowLeft: () => stepEnlarged(-1), ArrowRight: () => stepEnlarged(1) }[key];
  if (key === "Escape") return changing(() => {});
  if (photo && key === " ") return () => toggle(photo, event.shiftKey);
  if (photo && key === "Enter") return () => enlarge(photo);
  if (photo && key.startsWith("Arrow")) return () => neighbour(photo, key)?.focus();
  return null;
}

document.addEventListener("keydown", (event) => {
  const work = byId("ask").open ? null : workFor(event);
  if (!work) return;
  event.preventDefault();
  work();
});
document.addEventListener("click", (event) => {
  const photo = event.target.closest("figure[role]");
  if (photo) event.target.closest(".enlarge") ? enlarge(photo) : toggle(photo, event.shiftKey);
});
document.addEventListener("dblclick", (event) => {
  const photo = event.target.closest("figure[role]");
  if (photo) enlarge(photo);
});
document.addEventListener("focusin", ({ target }) => {
  if (!target.closest("article")) return;
  makeTabStop(target);
  if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest" });
});
byId("large").addEventListener("close", () => {
  const last = enlarged.rows[enlarged.index];
  enlarged = null;
  visiblePhotos().find((photo) => rowOf(photo) === last)?.focus();
});
window.addEventListener("storage", () => {
  refresh();
  draw();
});

for (const [id, work] of Object.entries(COMMANDS)) byId(id).onclick = work;
byId("before").onclick = () => stepEnlarged(-1);
byId("after").onclick = () => stepEnlarged(1);
byId("bar").hidden = byId("help").hidden = false;
new ResizeObserver(() => {
  document.documentElement.style.scrollPaddingBottom = `${byId("bar").offsetHeight + 16}px`; // so that it hides no focused photo
}).observe(byId("bar"));
draw();
