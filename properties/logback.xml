<!-- The daemon's log: a line per event, with tabs between level, class and message. -->
<configuration>
  <appender name="out" class="ch.qos.logback.core.ConsoleAppender">
    <encoder>
      <!-- Some messages quote a whole batch. The inner replacement cuts them where the records begin. -->
      <pattern>%level\t%logger{0}\t%replace(%replace(%msg %ex{1}){'(?s)(\x7B"action"|\x7B"records"|\[?KinesisClientRecord\x28).*', '[records left out]'}){'\s+', ' '}%nopex%n</pattern>
    </encoder>
  </appender>

  <!-- Several lines for each batch, and the value of every property. -->
  <logger name="software.amazon.kinesis.multilang" level="WARN"/>
  <!-- Would log each line of a processor's own log as an error. They are copied to stderr as they are. -->
  <logger name="software.amazon.kinesis.multilang.DrainChildSTDERRTask" level="OFF"/>
  <!-- `kinesis-vcr record` learns from it that the daemon is up. -->
  <logger name="software.amazon.kinesis.coordinator.Scheduler" level="INFO"/>
  <!-- Warns at every stop that it drops metrics, even when there are none. -->
  <logger name="software.amazon.kinesis.metrics.CloudWatchPublisherRunnable" level="ERROR"/>

  <root level="${vcr.log.level:-WARN}">
    <appender-ref ref="out"/>
  </root>
</configuration>
