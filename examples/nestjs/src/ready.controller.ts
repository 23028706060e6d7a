import { Controller, Get } from "@nestjs/common";
import { type HealthCheckResult, HealthCheckService } from "@nestjs/terminus";
import { LanebusHealthIndicator } from "lanebus/nestjs";

@Controller("ready")
export class ReadyController {
  constructor(
    private readonly health: HealthCheckService,
    private readonly lanebus: LanebusHealthIndicator,
  ) {}

  @Get()
  check(): Promise<HealthCheckResult> {
    return this.health.check([() => this.lanebus.isHealthy("events")]);
  }
}
