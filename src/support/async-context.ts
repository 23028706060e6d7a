import { AsyncResource } from "node:async_hooks";

/**
 * A resource copies the stores of whoever makes it, and lanebus may be loaded inside a request. Node has no public way
 * to leave them all, so they are deleted by the names of its own symbols.
 */
const root = new AsyncResource("lanebus");
for (const member of Object.getOwnPropertySymbols(root)) {
  if (/store|frame/i.test(member.description ?? "")) Reflect.deleteProperty(root, member);
}

const create = (): AsyncResource => new AsyncResource("lanebus");

/** A context in which every `AsyncLocalStorage` is empty. It is new, since `enterWith` changes the current one. */
export function emptyContext(): AsyncResource {
  return root.runInAsyncScope(create);
}

export function inEmptyContext<T>(work: () => T): T {
  return emptyContext().runInAsyncScope(work);
}
