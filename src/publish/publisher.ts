import { AsyncLocalStorage } from "node:async_hooks";
import { LanebusError } from "../errors.ts";
import { type BusEvent, writeEnvelope, writeEscapedEnvelope } from "../event/envelope.ts";
import { type EncodedData, encodeData } from "../event/schema.ts";
import { type Awaitable, ignore, isThenable, Mutex } from "../support/async.ts";
import type { Clock } from "../support/clock.ts";
import { type Layer, runLayers } from "../support/compose.ts";
import { endsWithin } from "../support/time.ts";
import type { Batcher } from "./batcher.ts";
import type { Address, MiddlewareCall } from "./pending-publish.ts";
import { addressOf, eventOf, type Request } from "./request.ts";
import { findOversize } from "./size.ts";

export interface Published {
  id: string;
  /** Only with `dedupe`. If true, nothing was published, and `id` is that of the first event. */
  duplicate?: boolean;
}

/** What publish middleware sees. It may change `metadata` and `traceparent` before it calls `next`. */
export type OutgoingEvent = Readonly<Omit<BusEvent, "metadata" | "traceparent">> &
  Pick<BusEvent, "metadata" | "traceparent">;

/** Takes an event in the place of the batchers. */
export type Write = (address: Address, body: string, id: string) => Promise<void>;

/** An event whose data is JSON already. Middleware may still change its envelope. */
interface Draft {
  readonly event: BusEvent;
  readonly json: string | undefined;
}

interface PublisherSettings {
  readonly source: string;
  readonly clock: Clock;
  readonly maxEventSize: number;
  readonly escapeAttributes: boolean;
  readonly timeout: number;
  readonly middleware: readonly Layer<OutgoingEvent>[];
}

/** Only a bus with publish middleware enters it, so no other pays for the promise hooks that it turns on. */
const inMiddleware = new AsyncLocalStorage<MiddlewareCall>();
let middlewareCalls = 0;

/** Turns a call to `publish` into bytes, and queues them in call order. */
export class Publisher {
  readonly #settings: PublisherSettings;
  /** A key is known only after validation, so an asynchronous schema holds up every later call. */
  readonly #validations = new Mutex();
  #validating = 0;

  constructor(settings: PublisherSettings) {
    this.#settings = settings;
  }

  /** With `write`, which is called in this tick unless a schema or middleware waits, the order is the caller's to keep. */
  publish(request: Request, data: unknown, write?: Write): Promise<Published> {
    const encoded = encodeData(request.definition, data);
    if (isThenable(encoded))
      return this.#sendLater(
        request,
        encoded.then((each) => this.#draft(request, each)),
        write,
      );
    const draft = this.#draft(request, encoded);
    return write || this.#validating === 0 ? this.#send(request, draft, write) : this.#sendLater(request, draft);
  }

  /** Resolves when every call so far is with a batcher. */
  queued(): Promise<void> {
    return this.#validations.run(ignore);
  }

  async #sendLater(request: Request, drafting: Awaitable<Draft>, write?: Write): Promise<Published> {
    const { timeout } = this.#settings;
    const inTime = endsWithin(timeout, Promise.resolve(drafting));
    const send = async (): Promise<{ sent: Promise<Published> }> => {
      if (await inTime) return { sent: this.#send(request, await drafting, write) };
      const message = `The schema of "${request.definition.type}" gave no answer in ${timeout} ms, so the event was not sent. Check its asynchronous steps.`;
      throw new LanebusError("PUBLISH_TIMEOUT", message);
    };
    if (write) return (await send()).sent;
    this.#validating++;
    return (await this.#validations.run(() => send().finally(() => this.#validating--))).sent;
  }

  #draft(request: Request, { value, json }: EncodedData): Draft {
    return { event: eventOf(request, value, this.#settings.source, this.#settings.clock.now()), json };
  }

  #seal({ event, json }: Draft): string {
    const body = (this.#settings.escapeAttributes ? writeEscapedEnvelope : writeEnvelope)(event, json);
    const oversize = findOversize(event.type, body, this.#settings.maxEventSize, "maxEventSize");
    if (oversize) throw oversize;
    return body;
  }

  #send(request: Request, draft: Draft, write: Write | undefined): Promise<Published> {
    const { middleware } = this.#settings;
    const { batchers } = request.destination;
    const address = addressOf(request, draft.event);
    const { id } = draft.event;
    if (write)
      return runLayers(middleware, draft.event, () => write(address, this.#seal(draft), id)).then(() => ({ id }));
    if (batchers.length > 1 || middleware.length > 0 || request.admit)
      return this.#sendInSteps(request, address, draft);
    const body = this.#seal(draft);
    return new Promise((resolve, reject) => {
      const pending = batchers[0].reserve(address, (error) => (error ? reject(error) : resolve({ id })));
      batchers[0].fill(pending, body);
    });
  }

  async #sendInSteps({ destination, admit }: Request, address: Address, draft: Draft): Promise<Published> {
    const { middleware } = this.#settings;
    const outer = inMiddleware.getStore();
    const parent = outer?.places.length ? outer : undefined;
    const call: MiddlewareCall = { order: parent?.order ?? ++middlewareCalls, parent, places: [] };
    const places: Place[] = [];
    const send = async (): Promise<void> => {
      call.places = [];
      const body = this.#seal(draft);
      const fill = async (): Promise<void> => {
        for (const place of places) await place.fill(body);
      };
      await (admit ? admit(address, body, draft.event.id, fill) : fill());
    };
    try {
      // Places are taken now, so that slow middleware cannot change the order.
      for (const batcher of destination.batchers) places.push(reservePlace(batcher, address, call));
      if (middleware.length === 0) await send();
      else await inMiddleware.run(call, runLayers<OutgoingEvent>, middleware, draft.event, send);
      return { id: draft.event.id };
    } finally {
      call.places = [];
      for (const place of places) place.giveUp();
    }
  }
}

interface Place {
  fill(body: string): Promise<void>;
  giveUp(): void;
}

function reservePlace(batcher: Batcher, address: Address, call: MiddlewareCall): Place {
  let answer: (error?: unknown) => void = ignore;
  const answered = new Promise<unknown>((resolve) => {
    answer = resolve;
  });
  const publish = batcher.reserve(address, answer, call);
  call.places.push(publish);
  return {
    async fill(body: string): Promise<void> {
      batcher.fill(publish, body);
      const error = await answered;
      if (error) throw error;
    },
    giveUp: () => batcher.withdraw(publish),
  };
}
