import { type ChannelModel, connect, type SocketOptions } from "amqplib";
import type { LanebusError } from "../../../errors.ts";
import { ignore } from "../../../support/async.ts";
import type { BrokerNode } from "../options.ts";
import { translateDialling } from "./errors.ts";
import { coalesceWrites } from "./internals.ts";

const DIAL_TIME = 5000;
const WRITE_BUFFER = 256 * 1024;

export interface Dialled {
  readonly model: ChannelModel;
  readonly node: BrokerNode;
  /** Ends the socket at once. amqplib only half closes it, and waits for an answer that may never come. */
  destroy(): void;
}

async function dialNode(node: BrokerNode, name: string, stop: AbortSignal): Promise<Dialled> {
  const socket = new AbortController();
  const destroy = (): void => socket.abort();
  const options = {
    ...node.socket,
    noDelay: true,
    timeout: DIAL_TIME,
    signal: socket.signal,
    writableHighWaterMark: WRITE_BUFFER,
    clientProperties: { connection_name: name },
  };
  stop.addEventListener("abort", destroy);
  try {
    const model = await connect(node.address, options as SocketOptions);
    // The cause comes again with "close".
    model.on("error", ignore);
    coalesceWrites(model);
    return { model, node, destroy };
  } finally {
    stop.removeEventListener("abort", destroy);
  }
}

/** Tries each node once, in order. */
export async function dial(nodes: readonly BrokerNode[], name: string, stop: AbortSignal): Promise<Dialled> {
  let failure: LanebusError | undefined;
  for (const node of nodes) {
    stop.throwIfAborted();
    try {
      return await dialNode(node, name, stop);
    } catch (cause) {
      if (failure?.code !== "ACCESS_DENIED") failure = translateDialling(cause, node.label);
    }
  }
  throw failure;
}
