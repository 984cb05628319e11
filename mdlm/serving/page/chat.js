// The chat page. All text is set through textContent, so none is read as markup.
const $ = (selector, root = document) => root.querySelector(selector);
let model = null, messages = [], running = null;

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("#key").value}` };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (response.status === 401) $("#locked").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done;) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection was lost.");
}

// Streams one sampler's answer into a new panel of `row`. Returns its text, or null if it failed.
async function answer(row, request, sampler) {
  const panel = row.appendChild($("#answer").content.firstElementChild.cloneNode(true));
  const canvas = $(".cells", panel), footer = $("footer", panel), main = $("main");
  $("h2", panel).textContent = sampler;
  let text = "", began = null;
  try {
    const path = model.chat ? "v1/chat/completions" : "v1/completions";
    for await (const { choices: [choice], usage } of chunks(await call(path, { ...request, sampler }, running.signal))) {
      const following = main.scrollHeight - main.scrollTop - main.clientHeight < 120;
      began ??= performance.now();
      text += choice?.delta?.content ?? choice?.text ?? "";
      if (choice?.trace) {
        drawCells(canvas, choice.trace.cells, model.puzzles);
        footer.textContent = `${choice.trace.passes} passes`;
      } else if (usage) {
        const rate = (1000 * usage.completion_tokens) / (performance.now() - began);
        footer.textContent = `${usage.completion_tokens} tokens · ${usage.passes} passes · ${rate.toFixed(1)} tokens/s`;
        if (!model.puzzles) canvas.textContent = text;
        canvas.classList.add("final");
      }
      if (following) main.scrollTop = main.scrollHeight;
    }
    return text;
  } catch (error) {
    footer.textContent = error.name === "AbortError" ? "Stopped." : error.message;
    footer.className = "error";
    return null;
  }
}

function setRunning(controller) {
  running = controller;
  $("#send").hidden = $("#clear").disabled = running !== null;
  $("#stop").hidden = running === null;
}

async function send() {
  const prompt = $("#prompt").value, asked = [...messages, { role: "user", content: prompt }];
  const number = (input) => (input.value === "" ? null : input.valueAsNumber);
  const request = {
    ...(model.chat ? { messages: asked } : { prompt }),
    ...{ stream: true, trace: true, stream_options: { include_usage: true } },
    seed: Math.floor(Math.random() * 2 ** 32),
    temperature: number($("#temperature")),
    max_tokens: model.puzzles ? null : number($("#tokens")),
  };
  const question = Object.assign(document.createElement("p"), { className: "question", textContent: prompt });
  const row = Object.assign(document.createElement("div"), { className: "answers" });
  $("main").append(question, row);
  $("#prompt").value = "";
  setRunning(new AbortController());
  const samplers = [$("#first").value, $("#second").value].filter(Boolean);
  const answers = Promise.all(samplers.map((sampler) => answer(row, request, sampler)));
  $("main").scrollTop = $("main").scrollHeight;
  const [text] = await answers;  // The chat goes on from the first sampler's answer.
  if (text === null) $("#prompt").value ||= prompt;
  else messages = [...asked, { role: "assistant", content: text }];
  setRunning(null);
}

async function connect() {
  try {
    [model] = (await (await call("v1/models")).json()).data;
  } catch (error) {
    $("#problem").textContent = $("#locked").hidden ? error.message : "Enter the server's API key.";
    return;
  }
  const options = () => [...new Set([model.sampler, ...model.samplers])].map((name) => new Option(name, name));
  $("#first").replaceChildren(...options());
  $("#second").replaceChildren(new Option("none", ""), ...options());
  document.title = $("h1").textContent = model.id;
  $("#prompt").placeholder = model.chat ? "A message" : model.puzzles ? "A puzzle, with . for each blank" : "A text to continue";
  $("#length").hidden = model.puzzles;
  $("#problem").textContent = "";
  $("#send").disabled = false;
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  if (model && !running) send();
};
$("#prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("#stop").onclick = () => running.abort();
$("#clear").onclick = () => {
  messages = [];
  $("main").replaceChildren();
};
$("#key").onchange = connect;
connect();
