import { busStopped } from "../errors.ts";
import { asBrokerError, unsupported } from "../port/errors.ts";
import type { Connection, OpenSettings, Transport } from "../port/transport.ts";
import { Batcher, type Connector } from "../publish/batcher.ts";
import { ignore, singleFlight } from "../support/async.ts";
import { inEmptyContext } from "../support/async-context.ts";

/** A bus's use of one transport: the connection, made on first use, and the queue of publishes in front of it. */
export class BrokerClient implements Connector {
  readonly transport: Transport;
  readonly batcher: Batcher;
  connection: Connection | undefined;
  readonly #settings: OpenSettings;
  readonly #maxEventSize: number | undefined;
  #opening: Promise<Connection> | undefined;
  #closed = false;

  constructor(transport: Transport, settings: OpenSettings, publishTimeout: number, maxEventSize: number | undefined) {
    this.transport = transport;
    this.batcher = new Batcher(this, publishTimeout);
    this.#settings = settings;
    this.#maxEventSize = maxEventSize;
  }

  async connect(): Promise<Connection> {
    if (this.#closed) throw busStopped();
    if (this.connection) return this.connection;
    this.#opening = this.#open();
    return this.#opening;
  }

  /** Runs an administrative call. */
  async use<T>(action: (connection: Connection) => Promise<T>): Promise<T> {
    try {
      return await action(await this.connect());
    } catch (error) {
      throw this.#closed ? busStopped() : asBrokerError(error);
    }
  }

  async close(): Promise<void> {
    this.#closed = true;
    this.batcher.close(busStopped());
    await this.#opening?.catch(ignore);
    await this.connection?.close();
  }

  readonly #open = singleFlight(async (): Promise<Connection> => {
    const connection = await inEmptyContext(() => this.transport.open(this.#settings));
    if ((this.#maxEventSize ?? 0) <= connection.maxEventSize) {
      this.connection = connection;
      return connection;
    }
    await connection.close();
    throw unsupported(
      this.transport.name,
      `maxEventSize: ${this.#maxEventSize}`,
      `This broker has room for ${connection.maxEventSize} bytes. Lower the option, or raise the broker's limit.`,
    );
  });
}
