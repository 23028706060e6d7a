import type { Message } from "amqplib";
import { LanebusError } from "../../../errors.ts";
import { onAbort } from "../../../support/async.ts";
import { messageOf } from "../../../support/describe.ts";
import { Fifo } from "../../../support/fifo.ts";
import { ScratchFile } from "../../../support/scratch-file.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";

/** For each message that the broker may send ahead. So small events never reach the disk. */
const BYTES_PER_MESSAGE = 1024;
/** A file takes no more once this much of it has been read, so that its space is freed while a backlog lasts. */
const FILE_TURNOVER = 4 * 1024 * 1024;
const DISK_RETRY_PAUSE = 60_000;
const NO_BODY = Buffer.alloc(0);

interface Stored {
  readonly message: Message;
  readonly file: ScratchFile;
  readonly size: number;
}

/**
 * A channel's deliveries that wait their turn. Past a budget, their bodies wait on disk. The broker cannot be asked for
 * fewer bytes: its prefetch is a count, lowering that reorders returns, and a cancel lets the next consumer overtake.
 */
export class DiskBuffer {
  readonly #channel: ManagedChannel;
  readonly #budget: number;
  readonly #report: (error: LanebusError) => void;
  readonly #messages = new Fifo<Message>();
  readonly #stored = new Fifo<Stored>();
  #bytesInMemory = 0;
  #writing: ScratchFile | undefined;
  #failedAt = -Infinity;

  constructor(channel: ManagedChannel, prefetch: number, report: (error: LanebusError) => void) {
    this.#channel = channel;
    this.#budget = prefetch * BYTES_PER_MESSAGE;
    this.#report = report;
    onAbort(channel.ended, () => this.discard());
  }

  get length(): number {
    return this.#messages.length;
  }

  /** It may lack its body. */
  get first(): Message | undefined {
    return this.#messages.at(0);
  }

  push(message: Message): void {
    if (this.#channel.ended.aborted) return;
    const size = message.content.length;
    this.#messages.push(message);
    if (this.#bytesInMemory < this.#budget || size === 0 || !this.#store(message)) this.#bytesInMemory += size;
  }

  /** Undefined if there is none. A body that cannot be read ends the channel, and so the broker has them all back. */
  shift(): Message | undefined {
    const message = this.#messages.shift();
    if (!message) return undefined;
    const stored = this.#stored.at(0);
    if (stored?.message === message) return this.#load(stored);
    this.#bytesInMemory -= message.content.length;
    return message;
  }

  /** Empties it. The messages may lack their bodies. */
  discard(): Message[] {
    for (const file of new Set(this.#stored.takeAll().map(({ file }) => file))) file.close();
    this.#writing = undefined;
    this.#bytesInMemory = 0;
    return this.#messages.takeAll();
  }

  #store(message: Message): boolean {
    if (performance.now() - this.#failedAt < DISK_RETRY_PAUSE) return false;
    try {
      this.#writing ??= new ScratchFile();
      this.#writing.write(message.content);
    } catch (cause) {
      if (this.#writing?.isDrained) this.#writing.close();
      this.#writing = undefined;
      this.#failedAt = performance.now();
      this.#report(diskFault("wait in memory", cause));
      return false;
    }
    this.#stored.push({ message, file: this.#writing, size: message.content.length });
    message.content = NO_BODY;
    return true;
  }

  #load({ message, file, size }: Stored): Message | undefined {
    try {
      message.content = file.read(size);
    } catch (cause) {
      void this.#channel.close(diskFault("go back to the broker", cause));
      return undefined;
    }
    this.#stored.shift();
    if (file === this.#writing && (file.isDrained || file.bytesRead >= FILE_TURNOVER)) this.#writing = undefined;
    if (file.isDrained) file.close();
    return message;
  }
}

function diskFault(result: string, cause: unknown): LanebusError {
  const message = `Large events that RabbitMQ sent ahead ${result}, since a temporary file failed: ${messageOf(cause)}. Set TMPDIR to a folder that is writable and has room.`;
  return new LanebusError("UNAVAILABLE", message, { cause });
}
