/** The events in the fixtures of format 2, which adds the queues of parked and spilled keys to format 1. */
import { defineEvent } from "../../src/index.ts";

export interface Step {
  key: string;
  n: number;
  text: string;
}

export const fixture = (name: string) => new URL(`./fixtures/2/${name}`, import.meta.url);

export const NAMESPACE = "Shop";
export const GROUP = "orders";
export const Changed = defineEvent<Step>("order.changed", { key: ({ key }) => key });

/** On the NATS server that recorded them, the events of "größe" took a page of several parts. */
export const stepOf = (key: string, n: number): Step => ({ key, n, text: "😀".repeat(key === "größe" ? 300 : 1) });

/** Each key's first event was handled, and its second failed. This is how many it has in all. */
export const COUNTS = {
  // Parked, with events behind the letter or with none.
  parked: 5,
  größe: 6,
  alone: 2,
  // Parked, and their letters were taken while no instance ran. So a replay and a drop are on the route.
  replayed: 4,
  dropped: 4,
  // It was waiting for a retry, and its events had filled the window.
  spilled: 12,
};
export const FAILING = 2;
/** These have one more event, which is still on the route. */
export const WITH_BACKLOG = ["parked", "replayed", "spilled"];
