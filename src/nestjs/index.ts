export {
  Group,
  type HandlerDecorator,
  InjectBus,
  type Lookup,
  On,
  OnBatch,
  OnTimer,
  type Provided,
  Saga,
  Schedule,
  UseGlobalEnhancers,
} from "./decorators.ts";
export { type LanebusHealth, LanebusHealthIndicator } from "./health.ts";
export { LanebusModule } from "./module.ts";
export { LANEBUS, LANEBUS_OPTIONS, type LanebusModuleOptions } from "./options.ts";
