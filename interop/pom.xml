<?xml version="1.0" encoding="UTF-8"?>
<!-- Drives real RocketMQ, as the judge of compatibility and as a peer in benchmarks. See scripts/interop. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>uringlog</groupId>
  <artifactId>interop</artifactId>
  <version>0</version>

  <properties>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
    <maven.compiler.release>17</maven.compiler.release>
    <line>v5</line>
    <rocketmq.version>5.5.1</rocketmq.version>
  </properties>

  <profiles>
    <profile>
      <id>v5</id>
    </profile>
    <profile>
      <id>v4</id>
      <properties>
        <line>v4</line>
        <rocketmq.version>4.9.8</rocketmq.version>
      </properties>
    </profile>
  </profiles>

  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-store</artifactId>
      <version>${rocketmq.version}</version>
    </dependency>
    <dependency>
      <groupId>com.google.code.gson</groupId>
      <artifactId>gson</artifactId>
      <version>2.10.1</version>
    </dependency>
  </dependencies>

  <build>
    <directory>${project.basedir}/../target/interop/${line}</directory>
    <plugins>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.13.0</version>
        <configuration>
          <compileSourceRoots>
            <root>${project.basedir}/src/main/java</root>
            <root>${project.basedir}/src/${line}/java</root>
          </compileSourceRoots>
          <!-- "path" and "classfile" are about the dependencies' jars, not about this code. -->
          <compilerArgs>
            <arg>-Xlint:all,-path,-classfile</arg>
            <arg>-Werror</arg>
            <arg>-proc:none</arg>
          </compilerArgs>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.6.1</version>
        <configuration>
          <outputFile>${project.build.directory}/classpath</outputFile>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
