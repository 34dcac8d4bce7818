// The dialogs, buttons and keys that change the state of corrections.js.

// Correcting

// `work` on the state as all tabs have left it, and then the page.
function changing(work) {
  return (...values) => {
    refresh();
    notice = work(...values) ?? "";
    if (!enlarged) selected.clear();
    proposed = new Set();
    draw();
  };
}

// `objection` gives the reason why a name will not do, or nothing.
function ask(question, suggestion, then, objection = () => "") {
  const dialog = byId("ask");
  const input = dialog.querySelector("input");
  const inUse = [...state.inUse].filter((place) => place >= 0);
  dialog.querySelector("span").textContent = question;
  byId("names").replaceChildren(...inUse.map((place) => make("option", { value: nameOf(place) })));
  byId("objection").textContent = "";
  input.value = suggestion;
  dialog.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    const name = event.submitter.value ? clean(input.value) : "";
    refresh();
    const isReserved = [run.reserved.outlier, run.reserved.unlabelled].includes(keyOf(name));
    byId("objection").textContent = name && (isReserved ? "That name means no label. To take labels off, use Unlabel." : objection(name));
    if (byId("objection").textContent) return;
    dialog.close();
    if (name) changing(then)(name);
  };
  dialog.showModal();
  input.select();
}

// These two take the photos that the class has when OK is pressed: another tab may have changed it by then.

const EMPTIED = "Another tab has emptied this class.";
const isAnotherClass = (name, place) => findClass(name) !== place && (findClass(name) === JUNK || state.inUse.has(findClass(name)));

function rename(place) {
  const objection = (name) => {
    if (!state.inUse.has(place)) return EMPTIED;
    return isAnotherClass(name, place) ? "Another class has that name. To join the two, use Merge." : "";
  };
  ask(`Label every photo of ${nameOf(place)} as:`, nameOf(place), (name) => renameTo(place, name), objection);
}

function merge(place) {
  const close = hints.get(place)?.close;
  const suggestion = close >= 0 && state.inUse.has(close) ? nameOf(close) : "";
  const objection = (name) => {
    if (!state.inUse.has(place)) return EMPTIED;
    return isAnotherClass(name, place) ? "" : "No other class has that name.";
  };
  ask(`Label every photo of ${nameOf(place)} as another class:`, suggestion, (name) => mergeInto(place, name), objection);
}

// What the last Merge brought in, or else the half that differs most: without its labelled photos, if that leaves any.
function likelyToLeave(place, rows) {
  const merged = new Set(state.merges.findLast((merge) => merge.into === place)?.rows);
  const half = rows.filter((row) => run.half[row] && run.cluster[row] === place);
  const choices = [rows.filter((row) => merged.has(row)), half.filter((row) => !state.labelled[row]), half];
  return choices.find((part) => part.length && part.length < rows.length) ?? rows.slice(-1);
}

// The class's name with the first number that makes it free.
function freeName(place) {
  let number = 2;
  while (findClass(`${nameOf(place)} ${number}`) !== undefined) number++;
  return `${nameOf(place)} ${number}`;
}

// The selected photos leave, if no other tab has moved them by then. With none selected it only selects some, for the person to check.
function split(place, rows) {
  const leaving = rows.filter((row) => selected.has(row));
  if (leaving.length) {
    const stillHere = () => leaving.filter((row) => state.place[row] === place);
    const objection = () => (stillHere().length ? "" : "Another tab has moved these photos.");
    const question = `Label the ${leaving.length} of ${rows.length} photos that leave as:`;
    ask(question, freeName(place), (name) => moveTo(stillHere(), name), objection);
    return;
  }
  proposed = new Set(likelyToLeave(place, rows));
  selected.clear();
  proposed.forEach((row) => selected.add(row));
  draw();
  cardOf(place).querySelector(".strips > div").scrollIntoView({ block: "nearest" });
}

function classButtons(place, rows) {
  const isAccepted = rows.every((row) => state.labelled[row]);
  return [
    button("Accept", changing(() => confirmRows(members(place))), isAccepted),
    button("Rename…", () => rename(place)),
    button("Merge…", () => merge(place)),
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
  make("a", { href: URL.createObjectURL(labelsFile()), download: labelsFileName() }).click();
  keep(SAVED, labelsFileName());
  draw();
}

// Where the browser refuses, the command is selected at least.
function copyCommand() {
  const code = byId("command").querySelector("code");
  getSelection().selectAllChildren(code);
  navigator.clipboard?.writeText(code.textContent).then(
    () => (byId("notice").textContent = "Copied"),
    () => (byId("notice").textContent = "Selected: press Ctrl+C"),
  );
}

const COMMANDS = {
  confirm: onPhotos(changing(confirmRows)),
  move: onPhotos((rows) => ask("Move to this class, or to a new one:", "", (name) => moveTo(rows, name))),
  mark: onPhotos(changing(markAsJunk)),
  unlabel: onPhotos(changing(unlabel)),
  undo: changing(undo),
  redo: changing(redo),
  save,
  copy: copyCommand,
};
const KEYS = { c: "confirm", m: "move", j: "mark", u: "unlabel", z: "undo", y: "redo", s: "save" };

// Pointer and keyboard

let lastClicked = null;

function enlarge(element) {
  const photos = visiblePhotos();
  enlarged = { rows: photos.map(rowOf), cards: photos.map((photo) => photo.closest("article")), index: photos.indexOf(element) };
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
document.addEventListener("click", (event) => {
  const section = event.target.closest("nav a, .map a")?.getAttribute("href");
  const target = section && byId(section.slice(1));
  if (!target) return;
  event.preventDefault(); // which would leave the focus nowhere
  const hasPhotos = target.matches("article, #next, #new, #known, #outliers");
  if (!hasPhotos) target.tabIndex = -1;
  (hasPhotos ? photoFrom(target) : target).focus({ preventScroll: true });
  target.scrollIntoView();
});
document.addEventListener("dblclick", (event) => {
  const photo = event.target.closest("figure[role]");
  if (photo) enlarge(photo);
});
document.addEventListener("focusin", ({ target }) => {
  if (!target.closest("article")) return;
  makeTabStop(target);
  remember(target);
  if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest" });
});
byId("large").addEventListener("close", () => {
  const [card, row] = [enlarged.cards[enlarged.index], enlarged.rows[enlarged.index]];
  home = { card, identity: String(row), index: enlarged.index - enlarged.cards.indexOf(card) };
  enlarged = null;
  focusHome();
});
byId("ask").addEventListener("close", () => {
  if (document.activeElement.matches("body, dialog *")) focusHome();
});
window.addEventListener("beforeunload", (event) => {
  refresh();
  if (!isUnsaved()) return;
  event.preventDefault();
  event.returnValue = true; // for older browsers
});
window.addEventListener("storage", () => {
  refresh();
  notice = "";
  draw();
});

for (const [id, work] of Object.entries(COMMANDS)) byId(id).onclick = work;
byId("before").onclick = () => stepEnlarged(-1);
byId("after").onclick = () => stepEnlarged(1);
byId("bar").hidden = byId("help").hidden = false;
new ResizeObserver(() => {
  document.documentElement.style.setProperty("--bar", `${byId("bar").offsetHeight + 16}px`);
}).observe(byId("bar"));
draw();
