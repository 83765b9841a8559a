// What scripts add to the pages about jobs. It builds on `live` from portal.js.
"use strict";

function offerTickAll() {
  const all = document.getElementById("tick-all");
  if (!all) return;
  const ticks = [...document.querySelectorAll("[data-tick]")];
  const ticked = ticks.filter((tick) => tick.checked).length;
  all.hidden = false;
  all.checked = ticked === ticks.length;
  all.indeterminate = ticked > 0 && !all.checked;
}

document.addEventListener("change", ({ target }) => {
  if (target.id === "tick-all") document.querySelectorAll("[data-tick]").forEach((tick) => (tick.checked = target.checked));
  // Whoever ticks a job means that job.
  if (target.closest(".tick")) target.form.scope.value = "ticked";
  offerTickAll();
});
document.addEventListener("refreshed", offerTickAll);
offerTickAll();

// Empty filters stay out of the address, which people pass on.
document.querySelector("[data-tidy]")?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

class Log {
  static KEPT_CHARACTERS = 200_000;
  // A log that has this much to catch up on is watched at its end instead.
  static MOST_BYTES = 2_000_000;

  constructor(section) {
    this.url = section.dataset.follow;
    this.section = section;
    this.view = section.querySelector("pre");
    this.attempt = this.offset = this.shownAttempt = 0;
  }

  // It stays at the end if it was there, and where the reader has scrolled to if not.
  show(text, replace) {
    const { view } = this;
    const wasAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 30;
    if (replace) view.replaceChildren();
    if (text) view.append(text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, ""));
    if (view.textContent.length > 2 * Log.KEPT_CHARACTERS && !live.isInUse(view)) {
      view.textContent = view.textContent.slice(-Log.KEPT_CHARACTERS);
      this.markCut(true);
    }
    if (wasAtEnd) view.scrollTop = view.scrollHeight;
  }

  markCut(isCut) {
    this.section.querySelector("[data-cut]").hidden = !isCut;
  }

  async ask(path) {
    const reply = await fetch(this.url + path, { headers: { "X-Refresh": "1" }, redirect: "error" });
    if (!reply.ok) throw new Error(reply.statusText);
    return reply.json();
  }

  async next() {
    const piece = await this.ask(`/next?attempt=${this.attempt}&offset=${this.offset}`);
    ({ attempt: this.attempt, offset: this.offset } = piece);
    if (piece.started && piece.attempt !== this.shownAttempt) {
      [this.shownAttempt, this.decoder] = [piece.attempt, new TextDecoder()];
      this.markCut(false);
      this.show("", true);
    }
    if (piece.skipped) this.show(`\n[${piece.skipped} bytes were not kept]\n`);
    const bytes = Uint8Array.from(atob(piece.data), (letter) => letter.charCodeAt(0));
    if (bytes.length) this.show(this.decoder.decode(bytes, { stream: true }));
    return piece.ended;
  }

  async tail() {
    await live.rest(2000);
    if (live.isInUse(this.view)) return false;
    const { text, ended } = await this.ask("/tail");
    this.markCut(true);
    this.show(text, true);
    return ended;
  }

  async follow() {
    const note = this.section.querySelector(".when-empty");
    note.textContent = "Nothing yet";
    for (let ended = false; !ended; ) {
      await live.rest(100);
      ended = await (this.offset > Log.MOST_BYTES ? this.tail() : this.next()).catch(() => live.rest(5000));
    }
    note.textContent = "Empty";
  }
}

document.querySelectorAll(".log pre").forEach((view) => (view.scrollTop = view.scrollHeight));
document.querySelectorAll("[data-follow]").forEach((section) => new Log(section).follow());

// The server would refuse them too, but only after they had been sent.
function checkFiles(form) {
  const inputs = [...form.querySelectorAll("[name=files]")];
  const files = inputs.flatMap((input) => [...input.files]);
  const { mostBytes, mostFiles } = form.dataset;
  const isTooMuch = files.length > mostFiles || files.reduce((sum, file) => sum + file.size, 0) > mostBytes;
  const problem = `This form takes at most ${mostFiles} files, with ${mostBytes / 2 ** 20} MB in all.`;
  for (const input of inputs) input.setCustomValidity(isTooMuch && input.files.length ? problem : "");
  form.reportValidity();
}

// Selects from where the error is to the end of that line.
function pointAtError(field) {
  const lines = field.value.split("\n").slice(0, field.dataset.line);
  const end = lines.join("\n").length;
  field.setSelectionRange(Math.min(end - lines.at(-1).length + (field.dataset.column - 1), end), end);
  field.focus({ preventScroll: true });
  field.scrollTop = (lines.length - 5) * parseFloat(getComputedStyle(field).lineHeight);
}

document.getElementById("submit")?.addEventListener("change", ({ target }) => target.files && checkFiles(target.form));
document.querySelectorAll("#jdl[data-line]").forEach(pointAtError);
