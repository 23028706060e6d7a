import type { StandardSchemaV1 } from "@standard-schema/spec";
import { LanebusError } from "../errors.ts";
import { encodeData, schemaMismatch } from "../event/schema.ts";
import { describe, messageOf } from "../support/describe.ts";

/** Every step reads and writes all of it. */
const MAX_STATE_SIZE = 1_000_000;

/** Turns a saga's states into JSON and back, by the rules for an event's data. */
export class StateCodec {
  readonly #saga: string;
  readonly #schema: StandardSchemaV1 | undefined;

  constructor(saga: string, schema: StandardSchemaV1 | undefined) {
    this.#saga = saga;
    this.#schema = schema;
  }

  async read(key: string, json: string | undefined): Promise<unknown> {
    if (json === undefined) return undefined;
    const state: unknown = JSON.parse(json);
    if (!this.#schema) return state;
    const result = await this.#schema["~standard"].validate(state);
    if (result.issues) throw this.#unfit(key, "read", schemaMismatch(this.#saga, result.issues));
    return result.value;
  }

  async write(key: string, state: unknown): Promise<string | undefined> {
    if (state === undefined) return undefined;
    try {
      const { json } = await encodeData({ type: this.#saga, schema: this.#schema }, state);
      const size = Buffer.byteLength(json ?? "");
      if (size <= MAX_STATE_SIZE) return json;
      throw new Error(`It is ${size} bytes, and the limit is ${MAX_STATE_SIZE}. Keep the bulk in a table of your own.`);
    } catch (cause) {
      throw this.#unfit(key, "saved", cause);
    }
  }

  #unfit(key: string, verb: string, cause: unknown): LanebusError {
    const message = `The state of key ${describe(key)} in saga "${this.#saga}" cannot be ${verb}. ${messageOf(cause)}`;
    return new LanebusError("INVALID_DATA", message, { cause });
  }
}
