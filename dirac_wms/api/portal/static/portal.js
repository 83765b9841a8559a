// What scripts add to pages that work without them.
"use strict";

// A one-time link has its code in the fragment. It takes a click to use it, which no previewer makes.
function takeLink() {
  const field = document.getElementById("token");
  if (!field || !location.hash.startsWith("#wmslink_")) return;
  field.value = location.hash.slice(1);
  history.replaceState(null, "", location.pathname + location.search);
  document.getElementById("by-token").hidden = true;
  document.getElementById("by-link").hidden = false;
  field.form.querySelector("button").focus();
}

// A session's pages are under /s/KEY, the only path that its cookie goes to. The key is made here and kept in local
// storage, which no other port can read. So a new session has the old one's key, and open tabs carry on.
const base = location.pathname.match(/^\/s\/[0-9a-f]{32}(?=\/)/)?.[0] ?? "";

function ownBase(make = false) {
  try {
    if (make && !localStorage.base) {
      const digits = [...crypto.getRandomValues(new Uint8Array(16))].map((byte) => byte.toString(16).padStart(2, "0"));
      localStorage.base = `/s/${digits.join("")}`;
    }
    return localStorage.base ?? "";
  } catch {
    return "";
  }
}

// The address bar shows no key, so that an address can be shared. One with no key leads here, and on to the session.
async function resumeSession() {
  const form = document.getElementById("token")?.form;
  if (base && base === ownBase()) history.replaceState(null, "", location.href.replace(base, ""));
  if (!form) return;
  form.addEventListener("submit", () => (form.action = `${(form.elements.base.value = ownBase(true))}/sign-in`));
  const wasTurnedAway = new URLSearchParams(location.search).has("next") && !form.elements.token.value;
  if (!wasTurnedAway || !ownBase()) return;
  document.body.hidden = true;
  const reply = await fetch(`${ownBase()}/session`, { headers: { "X-Refresh": "1" } }).catch(() => null);
  if (reply?.ok) {
    location.replace(ownBase() + form.elements.next.value + location.hash);
    // A download leaves this page in place.
    await new Promise((resolve) => setTimeout(resolve, 3000));
  }
  document.body.hidden = false;
  form.elements.token.focus();
}

// Makes `old` look like `fresh` but keeps its nodes, and so the focus, what is ticked and what is typed.
// An element with an id is never reused for another, so that a tick stays with its job.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  const keyOf = (node) => `${node.nodeName} ${node.getAttribute?.("id") ?? ""}`;
  const spare = Map.groupBy(old.childNodes, keyOf);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.shift(), node]);
  for (const nodes of spare.values()) nodes.forEach((node) => node.remove());
  // Elements that are already in order stay where they are, since moving one takes its focus away.
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    while (kept?.nodeType === Node.ELEMENT_NODE && next && next.nodeType !== Node.ELEMENT_NODE) next = next.nextSibling;
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
    if (kept) morph(kept, node);
  }
}

const live = {
  paused: false,
  regions: () => [...document.querySelectorAll("[data-live]")],
  get isResting() { return this.paused || document.hidden; },

  // Text is selected there, or rows are ticked, which must not move from under the pointer.
  isInUse(region) {
    const selection = getSelection();
    return (!selection.isCollapsed && selection.getRangeAt(0).intersectsNode(region)) || region.querySelector("[data-tick]:checked");
  },

  complain(text, offerSignIn = false) {
    const notice = document.getElementById("stale");
    notice.hidden = !text;
    notice.querySelector("span").textContent = text;
    notice.querySelector("a").hidden = !offerSignIn;
  },

  async refresh() {
    const address = document.querySelector("[data-source]")?.dataset.source ?? base + location.pathname.replace(base, "") + location.search;
    const reply = await fetch(address, { headers: { "X-Refresh": "1" } });
    if (reply.status === 401) return this.complain("Your session has ended. This page carries on once you have signed in from another tab.", true);
    if (!reply.ok) throw new Error(reply.statusText);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    for (const region of this.regions()) {
      const fresh = page.getElementById(region.id);
      if (fresh && !this.isInUse(region)) morph(region, fresh);
    }
    this.complain("");
    document.dispatchEvent(new Event("refreshed"));
  },

  async run() {
    const button = document.getElementById("pause");
    button.onclick = () => {
      this.paused = !this.paused;
      button.textContent = this.paused ? "Resume updates" : "Pause updates";
    };
    let took = 0;
    while (!(button.hidden = !this.regions().length)) {
      // A server that is slow to answer is asked less often.
      await this.rest(Math.max(1000 * Math.min(...this.regions().map((region) => region.dataset.live)), 4 * took));
      const began = performance.now();
      await this.refresh().catch(() => this.complain("The server doesn't answer, so this page may be out of date."));
      took = Math.min(performance.now() - began, 15000);
    }
  },

  async rest(milliseconds) {
    const sleep = (time) => new Promise((resolve) => setTimeout(resolve, time));
    await sleep(milliseconds);
    while (this.isResting) await sleep(300);
  },
};

// A form that is sent in vain takes the typed text and the chosen files with it, so the session is asked for first.
let vouchedFor = null;
async function sendSafely(event) {
  const { target: form, submitter } = event;
  const owner = document.querySelector(".who")?.dataset.owner;
  if (form === vouchedFor || !owner || form.method !== "post" || !form.querySelector("textarea, [type=text]")) return;
  event.preventDefault();
  const reply = await fetch(`${base}/session`, { headers: { "X-Refresh": "1" } }).catch(() => null);
  const session = reply?.ok && (await reply.json());
  if (session?.owner === owner) {
    live.complain("");
    form.elements.csrf.value = session.csrf;
    vouchedFor = form;
    form.requestSubmit(form.contains(submitter) ? submitter : null);
    vouchedFor = null;
  } else if (session || reply?.status === 401) {
    const cause = session ? `This browser is now signed in as ${session.owner}` : "Your session has ended";
    live.complain(`${cause}, so nothing was sent. Sign in as ${owner} in another tab, and then press the button again.`, true);
  } else {
    live.complain("The server doesn't answer, so nothing was sent. Try again in a moment.");
  }
}

takeLink();
resumeSession();
addEventListener("hashchange", takeLink);
addEventListener("submit", sendSafely);
live.run();
