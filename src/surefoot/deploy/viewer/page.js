// Runs before viser's client, and mends what its Python side cannot reach.

// viser runs whatever a server or a recording that is named in the address tells it to, so a link
// could bring foreign code into this page. Only the picture's resolution may be set there.
{
  const resolution = Number(new URLSearchParams(location.search).get("fixedDpr"));
  const query = resolution > 0 ? `?fixedDpr=${resolution}` : "";
  history.replaceState(null, "", location.origin + location.pathname + query);
}

// viser rewrites a slider's box at each key, which turns "-0" into "0" and "1.0" into "1". So it is
// shown no keys, and no such text until the number goes on or the box is left.
function onBox(kind, handle) {
  const listener = (event) => event.target.matches?.("input[inputmode]") && handle(event, event.target);
  addEventListener(kind, listener, { capture: true });
}

onBox("keydown", (event, box) => {
  event.stopPropagation();
  if (event.key === "Enter") box.blur();
});

onBox("input", (event, box) => {
  const comma = box.value.indexOf(",");
  if (comma >= 0) box.setRangeText(".", comma, comma + 1, "end");
  const pasted = event.data?.length > 1;
  if (!pasted && /^-0*$|\.(\d*0)?$/.test(box.value)) event.stopPropagation();
});

// A websocket of our own stays open for as long as the viewer runs.
function watchViewer(stopped) {
  const socket = new WebSocket(`${location.origin.replace("http", "ws")}${location.pathname}?alive`);
  socket.onopen = () => stopped && location.reload();
  socket.onclose = () => {
    if (!stopped) sayStopped();
    setTimeout(watchViewer, 1000, true);
  };
}

function sayStopped() {
  const notice = document.createElement("div");
  notice.className = "stopped";
  notice.setAttribute("role", "alert");
  notice.textContent = "The viewer has stopped. This page reloads when it is started again.";
  document.body.append(notice);
  document.title = `(stopped) ${document.title}`;
}

addEventListener("DOMContentLoaded", () => watchViewer(false));
