import { routeOf } from "../../../port/driver.ts";
import type { Outgoing } from "../../../port/transport.ts";
import { DUE_MARK } from "../consume/entry.ts";

/** Null if no event has the field, which spares both ends an array of nulls. */
function sparse<Field extends "to" | "note" | "delay">(batch: readonly Outgoing[], field: Field): unknown[] | null {
  return batch.some((event) => event[field] !== undefined) ? batch.map((event) => event[field]) : null;
}

function withDueAsNote(event: Outgoing): Outgoing {
  return event.due === undefined ? event : { ...event, note: DUE_MARK + event.due };
}

/** The arguments of the SQL function `append`, from routes to delays. pg sends a Buffer in binary, an array as text. */
export function appendArguments(events: readonly Outgoing[]): unknown[] {
  // The sort is stable. It puts a route's rows side by side, so that a reader visits fewer pages.
  const batch = events.toSorted((a, b) => routeOf(a.partition) - routeOf(b.partition));
  const bodies = Buffer.allocUnsafe(batch.reduce((sum, { body }) => sum + Buffer.byteLength(body), 0));
  let end = 0;
  const ends = batch.map(({ body }) => {
    if (typeof body === "string") end += bodies.write(body, end);
    else {
      bodies.set(body, end);
      end += body.length;
    }
    return end;
  });
  const routes = batch.map(({ partition }) => routeOf(partition));
  const types = batch.map(({ type }) => type);
  return [
    `{${routes}}`,
    types,
    `{${ends}}`,
    bodies,
    sparse(batch, "to"),
    sparse(batch.some(({ due }) => due !== undefined) ? batch.map(withDueAsNote) : batch, "note"),
    sparse(batch, "delay"),
  ];
}
