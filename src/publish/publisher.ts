import { AsyncLocalStorage } from "node:async_hooks";
import { LanebusError } from "../errors.ts";
import type { EventDefinition } from "../event/define.ts";
import { type BusEvent, writeEnvelope } from "../event/envelope.ts";
import { type EncodedData, encodeData } from "../event/schema.ts";
import { type Awaitable, ignore, isThenable, Mutex } from "../support/async.ts";
import type { Clock } from "../support/clock.ts";
import { type Layer, runLayers } from "../support/compose.ts";
import { endsWithin } from "../support/time.ts";
import type { Batcher } from "./batcher.ts";
import type { Address, MiddlewareCall } from "./pending-publish.ts";
import { addressOf, type Destination, eventOf, type PublishOptions, type Request, requestOf } from "./request.ts";
import { findOversize } from "./size.ts";

export interface Published {
  id: string;
}

/** What publish middleware sees. It may change `metadata` and `traceparent` before it calls `next`. */
export type OutgoingEvent = Readonly<Omit<BusEvent, "metadata" | "traceparent">> &
  Pick<BusEvent, "metadata" | "traceparent">;

/** Takes an event in the place of the batchers. */
export type Write = (address: Address, body: string) => Promise<void>;

interface PublisherSettings {
  readonly source: string;
  readonly clock: Clock;
  readonly maxEventSize: number;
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

  publish(
    destination: Destination,
    definition: EventDefinition,
    data: unknown,
    options: PublishOptions | undefined,
    cause: BusEvent | undefined,
  ): Promise<Published> {
    const request = requestOf(destination, definition, options, cause);
    const encoded = encodeData(definition, data);
    if (isThenable(encoded) || this.#validating > 0) return this.#queueInTurn(request, encoded);
    return this.#queue(request, this.#build(request, encoded.value), encoded.json);
  }

  /** Calls `write` in this tick, unless a schema or middleware waits. The order of such calls is the caller's to keep. */
  publishBy(
    write: Write,
    destination: Destination,
    definition: EventDefinition,
    data: unknown,
    options: PublishOptions,
    cause: BusEvent | undefined,
  ): Promise<Published> {
    const request = requestOf(destination, definition, options, cause);
    const finish = ({ value, json }: EncodedData): Promise<Published> => {
      const event = this.#build(request, value);
      const core = (): Promise<void> => write(addressOf(request, event), this.#seal(event, json));
      return runLayers(this.#settings.middleware, event, core).then(() => ({ id: event.id }));
    };
    const encoded = encodeData(definition, data);
    if (!isThenable(encoded)) return finish(encoded);
    const encoding = Promise.resolve(encoded);
    return endsWithin(this.#settings.timeout, encoding).then((inTime) =>
      inTime ? encoding.then(finish) : Promise.reject(this.#schemaTimedOut(request)),
    );
  }

  /** Resolves when every call so far is with a batcher. */
  queued(): Promise<void> {
    return this.#validations.run(ignore);
  }

  async #queueInTurn(request: Request, encoding: Awaitable<EncodedData>): Promise<Published> {
    const prepare = ({ value, json }: EncodedData) => ({ event: this.#build(request, value), json });
    const preparing = Promise.resolve(isThenable(encoding) ? encoding.then(prepare) : prepare(encoding));
    const inTime = endsWithin(this.#settings.timeout, preparing);
    this.#validating++;
    const { stored } = await this.#validations.run(async () => {
      try {
        if (!(await inTime)) throw this.#schemaTimedOut(request);
        const { event, json } = await preparing;
        return { stored: this.#queue(request, event, json) };
      } finally {
        this.#validating--;
      }
    });
    return stored;
  }

  #schemaTimedOut({ definition }: Request): LanebusError {
    return new LanebusError(
      "PUBLISH_TIMEOUT",
      `The schema of "${definition.type}" gave no answer in ${this.#settings.timeout} ms, so the event was not sent. Check its asynchronous steps.`,
    );
  }

  #build(request: Request, data: unknown): BusEvent {
    return eventOf(request, data, this.#settings.source, this.#settings.clock.now());
  }

  #seal(event: BusEvent, json: string | undefined): string {
    const body = writeEnvelope(event, json);
    const oversize = findOversize(event.type, body, this.#settings.maxEventSize, "maxEventSize");
    if (oversize) throw oversize;
    return body;
  }

  #queue(request: Request, event: BusEvent, json: string | undefined): Promise<Published> {
    const { batchers } = request.destination;
    const address = addressOf(request, event);
    if (batchers.length > 1 || this.#settings.middleware.length > 0) {
      return this.#queueInLayers(batchers, address, event, json);
    }
    const body = this.#seal(event, json);
    const { id } = event;
    return new Promise((resolve, reject) => {
      const publish = batchers[0].reserve(address, (error) => (error ? reject(error) : resolve({ id })));
      batchers[0].fill(publish, body);
    });
  }

  async #queueInLayers(
    batchers: readonly Batcher[],
    address: Address,
    event: BusEvent,
    json: string | undefined,
  ): Promise<Published> {
    const { middleware } = this.#settings;
    const outer = inMiddleware.getStore();
    const parent = outer?.places.length ? outer : undefined;
    const call: MiddlewareCall = { order: parent?.order ?? ++middlewareCalls, parent, places: [] };
    const places: Place[] = [];
    const send = async (): Promise<void> => {
      call.places = [];
      const body = this.#seal(event, json);
      for (const place of places) await place.fill(body);
    };
    try {
      // Places are taken now, so that slow middleware cannot change the order.
      for (const batcher of batchers) places.push(reservePlace(batcher, address, call));
      await (middleware.length === 0
        ? send()
        : inMiddleware.run(call, runLayers<OutgoingEvent>, middleware, event, send));
      return { id: event.id };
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
