/** Lets processes that run side by side work one at a time, in the order that they ask. */
import type { ChildProcess } from "node:child_process";
import { once } from "node:events";

const TURN = "turn";

/** The first has the turn. */
const line: ChildProcess[] = [];

function leave(child: ChildProcess) {
  const place = line.indexOf(child);
  if (place >= 0) line.splice(place, 1);
  if (place === 0) line[0]?.send(TURN);
}

/** In the parent. A child's turn lasts until it asks for the next, or ends. */
export function grantTurns(child: ChildProcess) {
  child.on("exit", () => leave(child));
  child.on("message", (message) => {
    if (message !== TURN) return;
    leave(child);
    if (line.push(child) === 1) child.send(TURN);
  });
}

/** In a child. */
export function nextTurn() {
  process.send?.(TURN);
  return once(process, "message");
}
