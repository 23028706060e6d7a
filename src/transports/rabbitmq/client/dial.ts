import { connect as connectSocket } from "node:net";
import { type ChannelModel, connect, type SocketOptions } from "amqplib";
import { hasCode, LanebusError } from "../../../errors.ts";
import { ignore } from "../../../support/async.ts";
import { messageOf } from "../../../support/describe.ts";
import { after, endsWithin } from "../../../support/time.ts";
import type { BrokerNode } from "../options.ts";
import { translateDialling } from "./errors.ts";
import { coalesceWrites, DIAL_TIMED_OUT } from "./internals.ts";

const DIAL_TIME = 5000;
/** The last part of that. */
const KNOCK_TIME = 1000;
const CLOSE_TIME = 500;
const WRITE_BUFFER = 256 * 1024;

export interface Dialled {
  readonly model: ChannelModel;
  readonly node: BrokerNode;
  /** Ends the socket at once. amqplib only half closes it, and waits for an answer that may never come. */
  destroy(): void;
}

const silences = new WeakSet<object>();

/** Whether a dial failed because the node accepted the socket, and then said nothing. */
export function isSilence(error: unknown): error is LanebusError {
  return silences.has(error as object);
}

function silence({ label }: BrokerNode, cause: unknown): LanebusError {
  const message = `RabbitMQ at ${label} accepted the connection, but did not answer within ${DIAL_TIME} ms. RabbitMQ 3 does that when it is out of file handles, of which each quorum queue reserves three or more: raise its ulimit -n, or delete queues. Otherwise the node is frozen, or a proxy has no node behind it.`;
  const error = new LanebusError("UNAVAILABLE", message, { cause });
  silences.add(error);
  return error;
}

/** amqplib does not tell whether its socket was accepted. So when a dial is about to time out, this tries a bare one. */
function knockLate({ address }: BrokerNode): { wasAccepted(): boolean; end(): void } {
  const ended = new AbortController();
  let accepted = false;
  const cancel = after(DIAL_TIME - KNOCK_TIME, () => {
    const socket = connectSocket({ host: address.hostname, port: address.port as number, signal: ended.signal });
    socket.on("error", ignore).once("connect", () => {
      accepted = true;
      socket.destroy();
    });
  });
  return {
    wasAccepted: () => accepted,
    end(): void {
      cancel();
      ended.abort();
    },
  };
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
  const knock = knockLate(node);
  stop.addEventListener("abort", destroy);
  try {
    const model = await connect(node.address, options as SocketOptions);
    // The cause comes again with "close".
    model.on("error", ignore);
    coalesceWrites(model);
    return { model, node, destroy };
  } catch (cause) {
    const isSilent = knock.wasAccepted() && DIAL_TIMED_OUT.test(messageOf(cause));
    throw isSilent ? silence(node, cause) : translateDialling(cause, node.label);
  } finally {
    knock.end();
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
    } catch (error) {
      // These two say more than that a later node is down.
      if (failure?.code !== "ACCESS_DENIED" && (!isSilence(failure) || hasCode(error, "ACCESS_DENIED")))
        failure = error as LanebusError;
    }
  }
  throw failure;
}

export async function hangUp({ model, destroy }: Dialled): Promise<void> {
  await endsWithin(CLOSE_TIME, model.close());
  destroy();
}

/** Rejects if a node that reserves file handles for its queues leaves a further connection unanswered. */
export async function checkAccepting({ model, node }: Dialled, name: string, stop: AbortSignal): Promise<void> {
  if (!model.connection.serverProperties.version?.startsWith("3.")) return;
  await dialNode(node, name, stop).then(hangUp, (error: unknown) => {
    if (isSilence(error)) throw error;
  });
}
