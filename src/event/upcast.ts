import { LanebusError } from "../errors.ts";
import { explain } from "../support/describe.ts";
import { type EventDefinition, revisionOf } from "./define.ts";

/** Brings the data of an older revision up to the definition's. Rejects with `INVALID_DATA`. */
export async function upcast(definition: EventDefinition, from: number, old: unknown): Promise<unknown> {
  let data = old;
  for (let revision = from; revision < revisionOf(definition); revision++) {
    const step = definition.upcast?.[revision];
    const refusal = (why: string, cause?: unknown): LanebusError =>
      new LanebusError("INVALID_DATA", `upcast[${revision}] of "${definition.type}" ${why}, and replay the event.`, {
        cause,
      });
    if (!step) throw refusal("is missing. Add it");
    const hadData = data !== undefined;
    try {
      data = await step(data);
    } catch (cause) {
      throw refusal(`threw: ${explain(cause)}. Fix it`, cause);
    }
    // With no schema, a forgotten `return` would reach the handler.
    if (hadData && data === undefined) throw refusal("returned nothing. Return the new data");
  }
  return data;
}
