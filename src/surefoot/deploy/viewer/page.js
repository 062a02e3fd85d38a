// Runs before viser's client, and mends what its Python side cannot reach.

// viser runs whatever a server or a recording that is named in the address tells it to, so a link
// could bring foreign code into this page. Only the picture's resolution may be set there.
{
  const resolution = Number(new URLSearchParams(location.search).get("fixedDpr"));
  const query = resolution > 0 ? `?fixedDpr=${resolution}` : "";
  history.replaceState(null, "", location.origin + location.pathname + query);
}

// viser rewrites a slider's box at each key, which turns "-0" into "0" and "1.0" into "1". Such text
// is kept from it until the number goes on, or until Enter or leaving the box sends a "change".
addEventListener(
  "input",
  (event) => {
    const pasted = event.data?.length > 1;
    if (!pasted && /^-0*$|\.(\d*0)?$/.test(event.target.value)) event.stopPropagation();
  },
  true,
);

// A box is held to its slider's range as it is left.
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.matches("input[type=text]")) event.target.blur();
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
