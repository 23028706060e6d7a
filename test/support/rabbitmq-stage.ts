import { scenariosOn } from "../scenarios/stage.ts";
import { brokerOn } from "./rabbitmq-broker.ts";
import { RabbitServer, type RabbitSetup } from "./rabbitmq-server.ts";

/** Launches one node for the enclosing suite. `scenario` is an `it` whose tests each get a stage on it. */
export function scenariosOnRabbit(
  setup: () => RabbitSetup | Promise<RabbitSetup> = () => ({}),
  pace: "concurrent" | "sequential" = "concurrent",
) {
  let server: RabbitServer;
  const scenario = scenariosOn(async () => {
    server = await RabbitServer.launch(await setup());
    return brokerOn(server);
  }, pace);
  return { scenario, server: () => server };
}
